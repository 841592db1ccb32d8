"""The gate, residual, norm, rope and attention kernels, each against plain torch."""

import pytest
import torch
from torch.nn.functional import linear, silu

from gpupool.runtime.cpu.library import Program
from gpupool.runtime.cpu.matrix import pack
from gpupool.runtime.cpu.structs import Angles, Attention, AttentionSpread, Batch, Norm, Pages, Product, Rope
from gpupool.runtime.step import PAGE_SIZE, Span, Step
from tests.runtime.cpu import reference
from tests.runtime.cpu.reference import DTYPES, assert_near, noise


def run(kernels, *stages, **batch):
    kernels.run(Program(kernels, stages), Batch(**batch))


def step_batch(start, length, table):
    positions, slots, spans, pages = Step([Span(start, length, table)], []).layout
    return {
        "rows": length,
        "positions": positions,
        "slots": slots,
        "spans": spans,
        "span_count": 1,
        "pages": pages,
    }


def empty_pages(count, kv_heads, head_dim):
    """The pages, and views of their keys and values as [pages, PAGE_SIZE, kv heads, head size]."""
    data = torch.full((count, 2, kv_heads, PAGE_SIZE * head_dim), torch.nan)
    keys = data[:, 0].unflatten(-1, (head_dim, PAGE_SIZE)).permute(0, 3, 1, 2)
    values = data[:, 1].unflatten(-1, (PAGE_SIZE, head_dim)).permute(0, 2, 1, 3)
    return Pages(data=data, kv_heads=kv_heads, head_dim=head_dim), keys, values


def places(table, positions):
    return torch.tensor(table)[positions // PAGE_SIZE], positions % PAGE_SIZE


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (7, 45, 31), (50, 64, 128)])
def test_gated_product(kernels, dtype, rows, outputs, inputs):
    gate, up = ((noise(outputs, inputs, seed=seed) / inputs**0.5).to(dtype) for seed in (1, 2))
    x, out = noise(rows, inputs), torch.zeros(rows + 1, outputs)
    run(kernels, Product(matrix=pack(kernels, gate, up), x=x, out=out), rows=rows)
    assert_near(out[:rows], silu(linear(x.double(), gate.double())) * linear(x.double(), up.double()))
    assert not out[rows].any()


def test_silu_is_accurate_over_its_whole_range(kernels):
    values = torch.cat([torch.linspace(-100, 100, 20001), torch.tensor([-3e38, 3e38, torch.nan])])
    out = torch.empty(len(values))
    matrix = pack(kernels, values[:, None], torch.ones(len(values), 1))
    run(kernels, Product(matrix=matrix, x=torch.ones(1), out=out), rows=1)
    torch.testing.assert_close(out.double(), silu(values.double()), rtol=4e-7, atol=1e-25, equal_nan=True)


def test_product_adds_to_the_residual(kernels):
    weight, x, out = noise(37, 19), noise(9, 19), noise(9, 37)
    run(kernels, Product(matrix=pack(kernels, weight), x=x, out=out, accumulate=True), rows=9)
    assert_near(out, noise(9, 37) + linear(x.double(), weight.double()))


@pytest.mark.parametrize("size", [1, 7, 53, 576])
@pytest.mark.parametrize("magnitude", [0, 1e-3, 1e4])
def test_norm(kernels, size, magnitude):
    x, weight, out = noise(5, size) * magnitude, noise(size), torch.empty(5, size)
    run(kernels, Norm(weight=weight, x=x, out=out, size=size, eps=1e-5), rows=5)
    assert_near(out, reference.rms_norm(x.double(), weight, 1e-5), 1e-6)


def test_angles_are_accurate_at_far_positions(kernels):
    positions = torch.cat([torch.arange(500), torch.arange(500, 10**7, 9973)]).int()
    frequencies, turns = reference.frequencies(22), torch.empty(len(positions), 2, 11)
    angles = Angles(frequencies=frequencies, turns=turns, pairs=11, scale=1.25)
    run(kernels, angles, rows=len(positions), positions=positions)
    exact = (positions[:, None] * frequencies).double()
    assert_near(turns, 1.25 * torch.stack([exact.cos(), exact.sin()], 1), 1e-7)


@pytest.mark.parametrize("head_dim", [2, 6, 80, 128])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_turns_heads_and_fills_only_its_own_slots(kernels, head_dim, normed):
    [table], positions = reference.page_tables([45], 5), torch.arange(11, 45)
    pages, keys, values = empty_pages(5, 2, head_dim)
    qkv, turns, frequencies = (
        noise(34, 10, head_dim),
        torch.empty(34, head_dim),
        reference.frequencies(head_dim),
    )
    q, k, v = qkv.double().split([6, 2, 2], 1)
    query_norm, key_norm = noise(2, head_dim) if normed else (None, None)
    run(
        kernels,
        Angles(frequencies=frequencies, turns=turns, pairs=head_dim // 2, scale=1),
        Rope(pages=pages, qkv=qkv, heads=6, turns=turns, query_norm=query_norm, key_norm=key_norm, eps=1e-6),
        **step_batch(11, 34, table),
    )
    for actual, x, norm in [(qkv[:, :6], q, query_norm), (keys[places(table, positions)], k, key_norm)]:
        assert_near(actual, reference.rope(reference.rms_norm(x, norm, 1e-6), positions, frequencies, 1))
    assert torch.equal(values[places(table, positions)], v.float())
    assert keys.isfinite().sum() == values.isfinite().sum() == k.numel()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(1, 1, 6), (9, 3, 64), (10, 2, 80), (50, 1, 128)]
)
@pytest.mark.parametrize(("start", "length"), [(0, 1), (0, 131), (127, 2), (250, 23), (3000, 1)])
@pytest.mark.parametrize("window", [0, 1, 21, 200])
def test_attention_reads_only_what_its_queries_see(kernels, heads, kv_heads, head_dim, start, length, window):
    end = start + length
    [table] = reference.page_tables([end], 200)
    pages, keys, values = empty_pages(200, kv_heads, head_dim)
    k, v = noise(2, end, kv_heads, head_dim)
    seen = torch.arange(max(0, start + 1 - window) if window else 0, end)
    keys[places(table, seen)], values[places(table, seen)] = k[seen], v[seen]
    qkv, out = 3 * noise(length, heads + 2 * kv_heads, head_dim), torch.empty(length, heads, head_dim)
    scratch = torch.full((kernels.native.gp_attention_floats(head_dim, kernels.threads),), torch.nan)
    stages = [
        stage(
            pages=pages,
            qkv=qkv,
            out=out,
            heads=heads,
            window=window,
            scratch=scratch,
            threads=kernels.threads,
        )
        for stage in (AttentionSpread, Attention)
    ]
    run(kernels, *stages, **step_batch(start, length, table))
    assert_near(out, reference.attention(qkv[:, :heads].double(), k.double(), v.double(), window))
