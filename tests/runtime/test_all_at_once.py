"""Drafts, the cache's tiers and quantised weights together, with steps in flight, cancels and preemptions."""

import random
from contextlib import closing

import pytest

from gpupool.runtime.executor import LocalExecutor
from gpupool.runtime.load import load_layers
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.request import Request, SamplingParams
from gpupool.runtime.tiers.costs import Costs
from tests.runtime.tiny import LAYERS, churn, finish, random_ids, running

OPTIONS = {"device": "cpu", "threads": 1, "quantization": "int4"}


def workload():
    """Few prefixes, which come back after the device has lost them."""
    rng = random.Random(0)
    return [
        Request(
            n,
            [*random_ids(50, seed=rng.randrange(4)), *random_ids(rng.randrange(20), seed=n)],
            rng.randint(4, 30),
            SamplingParams(0.8 * (n % 2), n, top_k=4),
            logprobs=0,
            background=rng.random() < 0.2,
        )
        for n in range(30)
    ]


def scored(items):
    return [(item.tokens, item.scores, item.finish) for item in items]


@pytest.mark.parametrize("depth", [1, 3])
def test_every_token_and_score_is_the_plain_one(tiny, monkeypatch, depth):
    monkeypatch.setattr(Costs, "prefilled", lambda *_: None)  # a tiny model's may be quicker than a restore
    folder = tiny("llama")
    with running(folder, **OPTIONS) as runner:
        plain = {n: scored(items) for n, items in finish(runner, workload()).items()}
    options = LoadOptions(**OPTIONS, draft_tokens=6, draft=folder, kv_ram_bytes=2**20)
    with closing(load_layers(folder, range(LAYERS), options)) as model:
        executor = LocalExecutor(model.shards, depth, model.tiers)
        runner = model.lead(executor, pages=9, max_batch=4, bounds=(0, LAYERS))
        progress, cancelled = churn(runner, workload(), random.Random(depth), arrivals=0.2)
        stats = runner.stats
    got = {n: scored(items) for n, items in progress.items()}
    assert got == {n: items[: len(got[n])] if n in cancelled else items for n, items in plain.items()}
    assert stats.pages_in_use == 0
    assert min(stats.ram_hits, stats.preemptions, stats.accepted_tokens) > 0
