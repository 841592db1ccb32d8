"""Each family that may be paged and split gives transformers' own logits."""

import pytest
import torch

from gpupool.modelspec.families import FAMILIES
from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.device import CPU
from gpupool.runtime.executor import LocalExecutor
from gpupool.runtime.request import Request
from tests.runtime.tiny import (
    LAYERS,
    VARIANTS,
    answers,
    greedy,
    logits_through,
    random_ids,
    reference,
    running,
)

FIRST, SECOND = random_ids(70, seed=1), random_ids(41, seed=2)


def test_every_paged_family_has_a_parity_test():
    assert {model_type for model_type, _ in VARIANTS.values()} == set(FAMILIES)


@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "plain"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers_whole_and_in_three_stages(tiny, loader_of, variant, dtype, tuned):
    folder = tiny(variant, dtype)
    with torch.no_grad():
        model = reference(folder)
        expected = [model(torch.tensor([ids])).logits[0] for ids in (FIRST, SECOND)]
    loader = loader_of(folder, tuned)
    results = []
    for ranges in ([range(LAYERS)], [range(1), range(1, 3), range(3, LAYERS)]):
        shards = [loader.load(layers, CPU, pages=16) for layers in ranges]
        for shard in shards:
            assert shard.kernels == ("tuned" if tuned else "plain")
            for layer in shard.layers:
                shard.pool[layer].fill_(torch.nan)
        results.append(logits_through(LocalExecutor(shards), FIRST, SECOND))
    torch.testing.assert_close(results[0], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(results[1], results[0], atol=0, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_answers_equal_generate(tiny, variant):
    model = reference(tiny(variant))
    with running(tiny(variant)) as runner:
        assert runner.info.paged
        got = answers(runner, [Request(0, FIRST, 12), Request(1, SECOND, 12)])
    assert got == [greedy(model, FIRST, 12), greedy(model, SECOND, 12)]


@pytest.mark.parametrize("variant", ["llama", "granite"])
def test_a_stage_reads_only_its_own_tensors(tiny, loader_of, monkeypatch, variant):
    loader, names, read = loader_of(tiny(variant)), [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, name: names.append(name) or read(self, name))
    loader.load(range(1, 3), CPU, pages=1)
    assert {name.split(".")[2] for name in names} == {"1", "2"}
    assert len(names) == len(set(names))
