"""Tensors and steps as bytes: nothing is rounded, and nothing malformed gets through."""

import struct
from array import array
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpupool.distributed.parcel import BadParcel, Parcel, check_step, pack, unpack
from gpupool.distributed.ranges import get_layer_range_for_worker
from gpupool.distributed.tensors import TensorError, deserialize_tensor, serialize_tensor
from gpupool.runtime.step import Span, Step

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]


def parcel(*spans, rows=3):
    spans = [Span(start, length, array("i", pages), outputs) for start, length, pages, outputs in spans]
    return pack(Parcel(1, Step(spans, []), torch.ones(rows, 4)))


def damaged(data):
    edits = st.lists(st.tuples(st.integers(0, len(data) - 1), st.binary(max_size=2)), max_size=3)

    def apply(edits):
        result = bytearray(data)
        for at, new in edits:
            result[at : at + 1] = new
        return bytes(result)

    return edits.map(apply)


@given(st.sampled_from(DTYPES), st.lists(st.integers(0, 4), max_size=4))
def test_a_tensor_comes_back_as_it_was(dtype, shape):
    tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 99).to(dtype)
    tensor = tensor.transpose(0, -1) if shape else tensor
    torch.testing.assert_close(deserialize_tensor(serialize_tensor(tensor)), tensor, atol=0, rtol=0)


@given(damaged(serialize_tensor(torch.ones(2, 3))) | st.binary(max_size=20))
def test_damaged_bytes_are_refused_or_are_exactly_a_tensor(data):
    with suppress(TensorError):
        assert len(serialize_tensor(deserialize_tensor(data))) == len(data)


@pytest.mark.parametrize("shape", [(2**31, 2**16), (2**32 - 1,) * 3 + (0,)])
def test_a_huge_header_takes_no_memory(shape):
    with pytest.raises(TensorError):
        deserialize_tensor(b"gpt1\0" + struct.pack(f"<B{len(shape)}I", len(shape), *shape))


@pytest.mark.parametrize(
    "span",
    [(0, 2, [0], 0), (15, 3, [0], 0), (0, 3, [8], 0), (0, 3, [-1], 0), (0, 3, [0], 4), (30, 3, [0, 1, 2], 0)],
    ids=["rows", "too few pages", "past the pool", "before the pool", "outputs", "context"],
)
def test_a_step_that_would_leave_its_memory_is_refused(span):
    check_step(unpack(parcel((15, 3, [0, 7], 1)), 0, 4), pages=8, context=32)
    with pytest.raises(BadParcel):
        check_step(unpack(parcel(span), 0, 4), pages=8, context=32)


@given(damaged(parcel((15, 2, [0, 7], 1), (0, 1, [3], 0))))
def test_a_damaged_step_is_refused_or_stays_within_the_pool(data):
    with suppress(BadParcel):
        check_step(taken := unpack(data, 0, 4), pages=8, context=32)
        assert all(0 <= slot < 8 * 16 for slot in taken.step.layout.slots)


def test_layers_are_shared_evenly():
    assert [get_layer_range_for_worker(32, 3, index) for index in range(3)] == [(0, 11), (11, 22), (22, 32)]
    with pytest.raises(ValueError, match="at least one layer"):
        get_layer_range_for_worker(2, 3, 0)
