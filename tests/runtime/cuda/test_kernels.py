"""Each Triton kernel against plain torch, at odd shapes too."""

from array import array
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from gpupool.modelspec.quantization import Grid
from gpupool.runtime.attention import AttentionRule, PagedAttention
from gpupool.runtime.cuda.attention import TritonAttention
from gpupool.runtime.cuda.linear import linear
from gpupool.runtime.cuda.pointwise import QkvExtras, add_norm, rope_store, silu_gate
from gpupool.runtime.llama import LlamaShape
from gpupool.runtime.quantize import quantize
from gpupool.runtime.step import PAGE_SIZE, Span, Step
from tests.runtime.tiny import relative_error


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "softcap", "sinks"),
    [
        (7, 1, 128, None, None, False),
        (2, 2, 80, 37, None, False),
        (6, 2, 8, 100, 2.0, True),
        (20, 1, 256, None, None, True),
    ],
)
def test_attention_for_chunks_drafts_and_single_tokens(
    randn, device, dtype, tolerance, heads, kv_heads, head_dim, window, softcap, sinks
):
    cache = torch.full((40, 2, kv_heads, PAGE_SIZE, head_dim), torch.nan, dtype=dtype, device=device)
    pages = torch.randperm(40, generator=torch.Generator().manual_seed(0)).tolist()
    tables = [
        array("i", pages[:20]),
        array("i", pages[20:31]),
        array("i", pages[31:37]),
        array("i", pages[37:]),
    ]
    spans = [Span(300, 1, tables[0]), Span(130, 21, tables[1]), Span(63, 2, tables[2]), Span(0, 9, tables[3])]
    history = Step([Span(0, span.start + span.length, span.pages) for span in spans], [])
    PagedAttention(history, device).store(cache, *randn(2, len(history.layout.slots), kv_heads, head_dim))

    step, query = Step(spans, []), randn(33, heads, head_dim, dtype=dtype)
    rule = AttentionRule(head_dim**-0.5, window, softcap, randn(heads) + 3 if sinks else None)
    expected = PagedAttention(step, device).attend(cache, query.float(), rule)
    got = TritonAttention(step, device).attend(cache, query, rule)
    assert max(map(relative_error, got, expected)) < tolerance


@pytest.mark.parametrize("size", [7, 576])
@pytest.mark.parametrize("updated", [False, True])
def test_add_norm(randn, dtype, tolerance, size, updated):
    hidden, update, weight = randn(3, size), randn(3, size, dtype=dtype), randn(size)
    total = hidden + update if updated else hidden.clone()
    got = add_norm(hidden, update if updated else None, weight, 0.1, dtype)
    assert torch.equal(hidden, total)
    assert relative_error(got, rms_norm(total, (size,), weight, 0.1)) < tolerance


@pytest.mark.parametrize("size", [5, 1100])
def test_silu_gate(randn, dtype, tolerance, size):
    gate_up = randn(3, 2 * size, dtype=dtype) * 8
    gate, up = gate_up.float().chunk(2, dim=1)
    assert relative_error(silu_gate(gate_up), silu(gate) * up) < tolerance


@pytest.mark.parametrize(("head_dim", "extras"), [(6, True), (64, False), (80, True)])
def test_rope_store_skips_padding_rows(randn, device, dtype, tolerance, head_dim, extras):
    shape = LlamaShape(0, 0, 3, 1, head_dim, 0.1, torch.empty(0), 1.0)
    qkv, turns = randn(3, 5 * head_dim, dtype=dtype), randn(3, head_dim)
    bias, query_norm, key_norm = (randn(5 * head_dim), *randn(2, head_dim)) if extras else (None, None, None)
    query, key, value = (qkv.float() + (bias if extras else 0)).view(3, 5, head_dim).split((3, 1, 1), dim=1)

    def turned(heads, weight):
        x, y = (rms_norm(heads, (head_dim,), weight, 0.1) if extras else heads).chunk(2, dim=2)
        cos, sin = turns[:, None].chunk(2, dim=2)
        return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=2)

    cache = torch.zeros(3, 2, 1, PAGE_SIZE, head_dim, dtype=dtype, device=device)
    expected = cache.float().clone()
    expected[[2, 0], :, :, [5, 15]] = torch.stack((turned(key, key_norm), value), dim=1)[[0, 2]]
    slots = torch.tensor([37, -1, 15], dtype=torch.int32, device=device)
    got = rope_store(qkv, turns, slots, cache, QkvExtras(bias, query_norm, key_norm), shape)
    assert relative_error(got, turned(query, query_norm)) < tolerance
    assert relative_error(cache, expected) < tolerance


@pytest.mark.parametrize("grid", [Grid(8, 64), Grid(4, 32), Grid(4, 128)], ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 70), (70, 100, 5), (130, 200, 70)])
def test_quantised_products(randn, device, dtype, tolerance, grid, rows, inputs, outputs, monkeypatch):
    monkeypatch.setattr("gpupool.runtime.cuda.linear.UNPACKED_WEIGHTS", 8000)
    weight = quantize(randn(outputs, inputs, dtype=dtype) + randn(outputs, 1, dtype=dtype), grid, device)
    if grid.group == 128:
        weight = replace(weight, order=randn(inputs).argsort())
    x = randn(rows, inputs, dtype=dtype)
    assert relative_error(linear(x, weight), x.float() @ weight[:].float().T) < tolerance
