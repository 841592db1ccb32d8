"""A model's need of memory, as estimated before it loads."""

import pytest

from gpupool.worker.placement import Space
from gpupool.worker.sizing import measure_model, measure_space

WEIGHTS = 134_515_008  # of SmolLM2-135M
TOKEN = 2 * 30 * 3 * 64  # keys and values: layers, heads, and the size of each
CPU, CARD = (Space({0: 2**34}, 0, None, ram, greedy=True) for ram in (0, 2**34))


@pytest.mark.parametrize(
    ("keys", "space", "need"),
    [
        ({}, CPU, 2 * WEIGHTS + 8192 * TOKEN * 4),
        ({"context": 100}, CARD, 2 * WEIGHTS + 100 * TOKEN * 2),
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
    space = measure_space([0], 1.5)
    assert (list(space.free), space.cap, space.greedy) == ([0], 1.5 * 2**30, True)
