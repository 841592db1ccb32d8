"""Reading the headers of weight files, sound and damaged."""

import io
import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from gpupool.errors import ModelError
from gpupool.modelspec.headers import read_header
from gpupool.modelspec.spec import describe_model

TENSORS = {"a": torch.arange(6, dtype=torch.int32).view(2, 3), "b": torch.ones(5, dtype=torch.bfloat16)}
FILE = save(TENSORS, metadata={"format": "pt"})
values = st.recursive(
    st.none() | st.integers(-2, 9) | st.floats() | st.sampled_from(["F32", "U8", ""]),
    lambda inner: st.lists(inner, max_size=3),
)


def read(data):
    return read_header(io.BytesIO(data), len(data), "weights")


def test_entries_point_at_each_tensors_bytes():
    for name, entry in read(FILE).items():
        tensor = torch.frombuffer(bytearray(FILE[entry.start : entry.end]), dtype=getattr(torch, entry.dtype))
        assert torch.equal(tensor.view(entry.shape), TENSORS[name])
    assert set(read(FILE)) == set(TENSORS)


def test_a_file_cut_anywhere_is_refused():
    for length in range(len(FILE)):
        with pytest.raises(ModelError, match="weights is damaged"):
            read(FILE[:length])


@given(values | st.fixed_dictionaries({"dtype": values, "shape": values, "data_offsets": values}))
def test_any_header_is_refused_or_lies_within_the_file(fields):
    header = json.dumps({"a": fields}).encode()
    data = len(header).to_bytes(8, "little") + header + bytes(8)
    with suppress(ModelError):
        entry = read(data)["a"]
        assert len(data) - 8 <= entry.start <= entry.end <= len(data)


def test_a_real_models_spec_counts_its_tied_embedding_once(smol):
    shapes = {name: entry.shape for name, entry in read((smol / "model.safetensors").read_bytes()).items()}
    shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    spec = describe_model(json.loads((smol / "config.json").read_text()), shapes, width=2)
    assert (spec.layers, spec.kv_heads, spec.head_dim, spec.context) == (30, 3, 64, 8192)
    assert spec.weight_bytes(range(30)) == 2 * 134_515_008
    assert spec.weight_bytes(range(10, 20)) == 2 * 10 * 3_540_096


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", "float8_e8m0fnu", "complex64"])
def test_another_programs_packed_weights_are_not_called_damaged(dtype):
    assert read(save({"a": torch.empty(2, dtype=getattr(torch, dtype))}))["a"].dtype == dtype
