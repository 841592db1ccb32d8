"""A model's need of memory, as estimated before it loads."""

import pytest

from gpupool.errors import ModelError
from gpupool.worker import sizing
from gpupool.worker.pipe import MeasureModel, MeasureSpace
from gpupool.worker.placement import Space
from gpupool.worker.space import measure_space

WEIGHTS = 134_515_008  # of SmolLM2-135M
TOKEN = 2 * 30 * 3 * 64  # keys and values: layers, heads, and the size of each
CPU, CARD = (Space({0: 2**34}, 0, None, ram, greedy=True, on_card=bool(ram)) for ram in (0, 2**34))


def measure_model(keys, space):
    return sizing.measure_model(MeasureModel(keys, "llm", space)).bytes


@pytest.mark.parametrize(
    ("keys", "space", "need"),
    [
        ({}, CPU, 2 * WEIGHTS + 8192 * TOKEN * 4),
        ({"context": 96}, CARD, 2 * WEIGHTS + 96 * TOKEN * 2),
        ({"dtype": "float32", "kv_cache_gb": 1}, CPU, 4 * WEIGHTS + 2**30),
    ],
)
def test_the_need_is_the_weights_and_one_full_context(smol, keys, space, need):
    assert measure_model({"model_id": str(smol)} | keys, space) == need


def test_quantised_weights_need_less(smol):
    keys = {"model_id": str(smol), "context": 1}
    int4, int8, plain = (measure_model(keys | {"quantization": each}, CPU) for each in ("int4", "int8", None))
    assert WEIGHTS / 2 < int4 < int8 < plain


def test_the_space_carries_the_owners_cap():
    space = measure_space(MeasureSpace([0], 1.5, in_full=True))
    assert (list(space.free), space.cap, space.greedy) == ([0], 1.5 * 2**30, True)
    assert (space.cards[0].memory_bytes, "llm" in space.types) == (1.5 * 2**30, True)


def test_the_parts_of_a_model_need_what_the_whole_does(smol):
    head, rest, whole = (
        measure_model({"model_id": str(smol), "layers": each}, CPU) for each in ("0:12", "12:30", None)
    )
    assert head + rest == whole


def test_a_draft_model_counts_on_the_head_alone_and_only_if_it_is_to_run(smol):
    keys = {"model_id": str(smol), "context": 96}
    draft = measure_model(keys, CPU)
    for more, extra in [
        ({}, draft),
        ({"layers": "0:9", "kv_cache_gb": 1}, draft),
        ({"layers": "9:30"}, 0),
        ({"draft_tokens": 0}, 0),
    ]:
        alone = measure_model(keys | more, CPU)
        assert measure_model(keys | more | {"draft_model_id": str(smol)}, CPU) == alone + extra


def test_the_server_cannot_name_a_path_as_the_draft_model(smol):
    keys = {
        "model_id": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "draft_model_id": str(smol),
        "pool_model": True,
    }
    with pytest.raises(ModelError, match="a path on this machine"):
        measure_model(keys, CPU)


def test_an_attached_server_needs_no_memory_and_no_download():
    assert measure_model({"model_id": "not/anywhere", "server_url": "http://127.0.0.1:1"}, CPU) == 0


@pytest.mark.parametrize("name", ["{}", "./mine", "mine", "~/mine"])
def test_the_server_cannot_name_a_path_on_this_machine(smol, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").symlink_to(smol)
    with pytest.raises(ModelError, match="a path on this machine"):
        measure_model({"model_id": name.format(smol), "pool_model": True}, CPU)


@pytest.mark.parametrize("name", ["mine.gguf", "acme/tiny:Q4_0"])
def test_the_server_cannot_assign_gguf_weights(name):
    with pytest.raises(ModelError, match="safetensors only"):
        measure_model({"model_id": name, "pool_model": True}, CPU)
