"""Speculated = plain, to the last bit of every score, on real kernels."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gpupool.errors import ModelError
from gpupool.runtime.executor import LocalExecutor
from gpupool.runtime.load import load_layers
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.request import Request, SamplingParams
from gpupool.runtime.speculation.draft_model import DraftModel
from tests.runtime.tiny import LAYERS, VARIANTS, VOCABULARY, answers, churn, finish, running, save_tiny

SAMPLINGS = [
    SamplingParams(),
    SamplingParams(repetition_penalty=1.3, logit_bias={VOCABULARY - 1: 1.0}),
    SamplingParams(0.8, 7, top_k=4),
    SamplingParams(0.9, 11, top_p=0.9, presence_penalty=0.3, frequency_penalty=0.2),
]


class Forward:
    """A mask that, like a grammar, cannot take a token back."""

    def __init__(self):
        self.seen = []

    def allowed(self, generated):
        assert list(generated[: len(self.seen)]) == self.seen
        self.seen = list(generated)
        return np.arange(VOCABULARY) % 5 != len(generated) % 5


def workload():
    rng, requests = random.Random(0), []
    for n in range(24):
        prompt = [7] * rng.randrange(40) + rng.choices(range(3, VOCABULARY), k=rng.randint(1, 20))
        fields = {
            "stop_tokens": frozenset(rng.sample(range(VOCABULARY), rng.choice([0, 8]))),
            "choice": rng.randrange(2),
            "generated": [9] * rng.choice([0, 0, 3]),
            "logprobs": rng.choice([None, 2]),
            "background": rng.random() < 0.2,
            "mask": Forward() if rng.random() < 0.3 else None,
        }
        scored = fields["logprobs"] is not None and not fields["generated"] and rng.random() < 0.5
        requests.append(
            Request(n, prompt, rng.randint(4, 40), SAMPLINGS[n % 4], score_prompt=scored, **fields)
        )
    return requests


def uncached(items):
    return [replace(item, cached=0) for item in items]


@pytest.fixture(scope="module")
def plain(tiny):
    with running(tiny("llama")) as runner:
        return {n: uncached(items) for n, items in finish(runner, workload()).items()}


@pytest.fixture(scope="module")
def sibling(tiny, tmp_path_factory):
    """Makes a model that often agrees with the tiny one, with another vocabulary's size or context."""

    def make(**settings):
        model_type, own = VARIANTS["llama"]
        folder = save_tiny(tmp_path_factory.mktemp("draft"), model_type, own | settings)
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in load_file(tiny("llama") / "model.safetensors").items():
            rows = min(len(tensor), len(tensors[name]))
            tensors[name][:rows] = (tensor + 0.005 * torch.randn_like(tensor))[:rows]
        save_file(tensors, folder / "model.safetensors")
        return folder

    return make


@pytest.mark.parametrize(
    ("length", "depth", "draft"),
    [
        (5, 1, None),
        ("auto", 2, {}),
        (3, 1, {"vocab_size": VOCABULARY + 13}),
        (20, 3, {"vocab_size": VOCABULARY - 13, "max_position_embeddings": 64}),
    ],
    ids=str,
)
def test_in_a_small_pool_with_cancels_every_item_is_the_plain_one(tiny, sibling, plain, length, depth, draft):
    folder = None if draft is None else sibling(**draft)
    options = LoadOptions("cpu", threads=1, draft_tokens=length, draft=folder)
    with closing(load_layers(tiny("llama"), range(LAYERS), options)) as model:
        runner = model.lead(LocalExecutor(model.shards, depth), pages=9, max_batch=6, bounds=(0, LAYERS))
        progress, cancelled = churn(runner, workload(), random.Random(1), arrivals=0.4)
        stats, drafter = runner.stats, runner._speculator.drafter
    got = {n: uncached(items) for n, items in progress.items()}
    assert got == {n: items[: len(got[n])] if n in cancelled else items for n, items in plain.items()}
    assert stats.pages_in_use == 0
    assert drafter is None or drafter.model.cache.available == drafter.model.cache.pages
    if length != "auto":  # under which the steps depend on this machine's timing
        assert stats.preemptions > 0
        assert stats.cache_hits > 0
        assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
def test_a_model_that_drafts_for_itself_is_mostly_right_up_to_the_contexts_end(tiny, variant):
    requests = [Request(0, range(3, 200), 256 - 197, SAMPLINGS[3])]
    with running(tiny(variant)) as runner:
        expected = answers(runner, requests)
    with running(tiny(variant), draft_tokens=6, draft=tiny(variant)) as runner:
        assert answers(runner, requests) == expected
        assert runner.stats.accepted_tokens > 35


def test_a_draft_model_that_runs_out_of_memory_fails_no_request(tiny, plain, monkeypatch):
    tries = []

    def exhausted(*_):
        tries.append(1)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(DraftModel, "_run", exhausted)
    with running(tiny("llama"), draft_tokens=6, draft=tiny("llama")) as runner:
        assert {n: uncached(items) for n, items in finish(runner, workload()).items()} == plain
    assert tries


def test_the_draft_models_memory_counts_against_the_cap(tiny):
    folder, cap = tiny("llama"), 4 * 2**20
    with closing(load_layers(folder, range(LAYERS), LoadOptions("cpu", max_memory_bytes=cap))) as alone:
        pages = alone.pages
    options = LoadOptions("cpu", max_memory_bytes=cap, draft_tokens=2, draft=folder)
    with closing(load_layers(folder, range(LAYERS), options)) as model:
        assert model.pages < pages
        assert model.bytes + model.draft.bytes <= cap
    with pytest.raises(ModelError, match=r"The draft model cannot be loaded\. The model is too large"):
        load_layers(folder, range(LAYERS), replace(options, max_memory_bytes=2**16))
