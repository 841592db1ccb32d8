"""Choosing a model for a machine."""

import pytest

from gpupool.protocol.assignments import Card
from gpupool.worker.catalog import shortlist

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("gigabytes", "bandwidth", "best"),
    [
        (79, 2500e9, "Qwen/Qwen2.5-32B-Instruct"),
        (23, 900e9, "Qwen/Qwen3-4B-Instruct-2507"),
        (7, 250e9, "Qwen/Qwen2.5-1.5B-Instruct"),
        (256, 20e9, "Qwen/Qwen2.5-0.5B-Instruct"),  # room for any, but too slow to read
        (0.1, 1e9, SMALLEST),
    ],
)
def test_the_best_model_fits_and_is_quick_enough_to_read(gigabytes, bandwidth, best):
    models = shortlist(Card(0, "cpu", int(gigabytes * 2**30), bandwidth, 1))
    assert (models[0], models[-1]) == (best, SMALLEST)


def test_an_owner_who_names_only_the_type_gets_its_default_or_else_a_smaller_model():
    roomy = shortlist(Card(0, "cuda", 80 * 2**30, 3e12, 1), from_default=True)
    assert roomy[:2] == ["Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen3-4B-Instruct-2507"]
    small = shortlist(Card(0, "cuda", 8 * 2**30, 3e11, 1), from_default=True)
    assert small[0] == "Qwen/Qwen2.5-1.5B-Instruct"


def test_each_other_type_has_its_default_where_that_fits_and_else_a_smaller_model():
    roomy, tight = (shortlist(Card(0, "cpu", size * 2**30, 1, 1), "whisper") for size in (64, 2))
    assert (roomy[0], tight[0]) == ("openai/whisper-large-v3", "openai/whisper-small")
