"""The fused block: right against torch, and the same to the bit however the work is cut."""

from array import array
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from gpupool.errors import ModelError
from gpupool.runtime.cpu.library import load_kernels
from gpupool.runtime.cpu.llama import CpuLlama
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.step import Span, Step
from tests.runtime.cpu.reference import (
    DTYPES,
    LAYERS,
    VOCABULARY,
    RandomWeights,
    assert_near,
    check_block,
    exact_logits,
    make_shard,
    noise,
    prompt,
    run_prompts,
)


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_block_matches_torch(kernels, dtype, extras):
    check_block(kernels, RandomWeights(dtype, extras=extras))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(3, 3, 6), (7, 1, 80), (4, 2, 128), (9, 3, 64)])
def test_block_matches_torch_at_any_head_shape(kernels, heads, kv_heads, head_dim):
    check_block(kernels, RandomWeights(heads=heads, kv_heads=kv_heads, head_dim=head_dim, extras=True))


def test_step_may_have_any_number_of_rows(kernels):
    weights, tokens = RandomWeights(), prompt(700)
    assert_near(run_prompts([make_shard(kernels, weights)], [tokens])[0], exact_logits(weights, tokens))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("chunk", [1, 19, 1000])
def test_batch_chunks_and_threads_change_no_bit(kernels, threads, chunk):
    weights, prompts = RandomWeights(extras=True), [prompt(length) for length in (1, 300, 16, 129, 47)]
    with closing(load_kernels(threads)) as other:
        together = run_prompts([make_shard(other, weights)], prompts, chunk)
    for tokens, logits in zip(prompts, together, strict=True):
        assert torch.equal(logits, run_prompts([make_shard(kernels, weights)], [tokens])[0])


def test_splitting_the_layers_changes_no_bit(kernels):
    weights, prompts = RandomWeights(extras=True), [prompt(40)]
    split = [make_shard(kernels, weights, range(1)), make_shard(kernels, weights, range(1, 3))]
    assert torch.equal(
        run_prompts(split, prompts)[0], run_prompts([make_shard(kernels, weights)], prompts)[0]
    )


def test_span_reads_pages_that_a_later_span_of_its_step_writes(kernels):
    weights, tokens = RandomWeights(), prompt(40)
    spans = [Span(32, 8, array("i", [4, 2, 7])), Span(0, 32, array("i", [4, 2]))]
    shard = make_shard(kernels, weights)
    logits = shard.logits(shard.forward(Step(spans, tokens[32:] + tokens[:32])))
    assert torch.equal(logits.roll(-8, 0), run_prompts([make_shard(kernels, weights)], [tokens])[0])


def test_input_is_untouched_and_the_result_is_the_callers(kernels):
    shard, hidden = make_shard(kernels, RandomWeights()), noise(3, 53)
    step = Step([Span(0, 3, array("i", [0]))], [])
    result = shard.forward(step, hidden)
    kept = result.clone()
    shard.forward(step, hidden * 2)
    assert torch.equal(hidden, noise(3, 53))
    assert torch.equal(result, kept)


def test_no_rows_give_no_logits(kernels):
    assert make_shard(kernels, RandomWeights()).logits(torch.empty(0, 53)).shape == (0, VOCABULARY)


@pytest.mark.parametrize(
    ("page", "tokens", "hidden", "message"),
    [
        (100, [1, 2], None, "outside the pool"),
        (-1, [1, 2], None, "outside the pool"),
        (0, [1, VOCABULARY], None, "Token ids"),
        (0, [-1, 2], None, "Token ids"),
        (0, [1], None, "2 rows"),
        (0, [], torch.zeros(3, 53), "2 rows"),
        (0, [], torch.zeros(2, 52), "float32"),
        (0, [], torch.zeros(2, 53, dtype=torch.bfloat16), "float32"),
    ],
)
def test_step_that_would_stray_in_memory_is_refused(kernels, page, tokens, hidden, message):
    with pytest.raises((IndexError, ValueError), match=message):
        make_shard(kernels, RandomWeights()).forward(Step([Span(0, 2, array("i", [page]))], tokens), hidden)


def test_span_with_too_few_pages_does_not_write_to_its_neighbours(kernels):
    step = Step([Span(15, 2, array("i", [0])), Span(0, 1, array("i", [1]))], [1, 2, 3])
    with pytest.raises(IndexError, match="fewer pages"):
        make_shard(kernels, RandomWeights()).forward(step)


@pytest.mark.parametrize("fault", [{"frequencies": torch.ones(2)}, {"kv_heads": 4}], ids=["rope", "heads"])
def test_shape_that_would_stray_in_memory_is_refused(kernels, fault):
    weights = RandomWeights()
    weights.shape = replace(weights.shape, **fault)
    with pytest.raises(ModelError, match="does not fit this family"):
        CpuLlama(kernels, weights, LAYERS)


def test_pool_of_another_dtype_is_refused(kernels):
    shard = CpuLlama(kernels, RandomWeights(), LAYERS)
    with pytest.raises(ValueError, match="float32 KV pages"):
        shard.attach(KVCachePool(LAYERS, 4, 2, 10, torch.bfloat16, shard.device))
