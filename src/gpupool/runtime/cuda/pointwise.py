"""The small operations between a layer's matrix products, fused into one Triton kernel each."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gpupool.runtime.cuda.attention_kernels import PAGE
from gpupool.runtime.llama import LlamaShape

GATE_BLOCK = 1024


class QkvExtras(NamedTuple):
    """What some families apply between the QKV product and rope."""

    bias: torch.Tensor | None
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None


def add_norm(
    hidden: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, dtype: torch.dtype
) -> torch.Tensor:
    """Add `update` to the float32 `hidden` in place, and return the sum's RMS norm in `dtype`."""
    rows, size = hidden.shape
    out = torch.empty_like(hidden, dtype=dtype)
    block = triton.next_power_of_2(size)
    _add_norm[(rows,)](hidden, update, weight, out, eps, SIZE=size, BLOCK=block, num_warps=8)
    return out


def rope_store(
    qkv: torch.Tensor,
    turns: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
    extras: QkvExtras,
    shape: LlamaShape,
) -> torch.Tensor:
    """Apply the bias, the heads' norms and rope; store keys and values; return the queries, a view of `qkv`.

    `turns` is float32 [rows, head size]: cosines, then sines. A row with a negative slot is padding.
    """
    _rope_store[(len(qkv), shape.heads + 2 * shape.kv_heads)](
        *(qkv, *extras, turns, slots, cache, shape.eps),
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        HALF=shape.head_dim // 2,
        BLOCK=triton.next_power_of_2(shape.head_dim // 2),
        num_warps=1,
    )
    return qkv.view(len(qkv), -1, shape.head_dim)[:, : shape.heads]


def silu_gate(gate_up: torch.Tensor) -> torch.Tensor:
    """[rows, 2 * size] to silu(first half) * second half."""
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, size))
    _silu_gate[(rows, triton.cdiv(size, GATE_BLOCK))](gate_up, out, SIZE=size, BLOCK=GATE_BLOCK)
    return out


@triton.jit
def _add_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, real = tl.program_id(0) * SIZE + column, column < SIZE
    gain = tl.load(weight + column, real)
    x = tl.load(hidden + at, real, 0.0)
    if update is not None:
        x += tl.load(update + at, real, 0.0).to(tl.float32)
        tl.store(hidden + at, x, real)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps) * gain, real)


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    bias: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    turns: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (row, head), where the query's heads come first, then the key's, then the value's."""
    row, head = tl.program_id(0), tl.program_id(1)
    dim = tl.arange(0, BLOCK)
    real = dim < HALF
    slot = tl.load(slots + row).to(tl.int64)
    cos, sin = tl.load(turns + row * 2 * HALF + dim, real), tl.load(turns + (row * 2 + 1) * HALF + dim, real)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + dim
    x, y = tl.load(source, real, 0.0).to(tl.float32), tl.load(source + HALF, real, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + head * 2 * HALF + dim, real, 0.0)
        y += tl.load(bias + (head * 2 + 1) * HALF + dim, real, 0.0)
    if head < HEADS + KV_HEADS:
        if query_norm is not None:
            gain = query_norm if head < HEADS else key_norm
            inverse = tl.rsqrt(tl.sum(x * x + y * y, 0) / (2 * HALF) + eps)
            x *= inverse * tl.load(gain + dim, real, 0.0)
            y *= inverse * tl.load(gain + HALF + dim, real, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    if head < HEADS:
        tl.store(source, x, real)
        tl.store(source + HALF, y, real)
    elif slot >= 0:
        target = cache + ((slot // PAGE * 2 * KV_HEADS + head - HEADS) * PAGE + slot % PAGE) * 2 * HALF + dim
        tl.store(target, x, real)
        tl.store(target + HALF, y, real)


@triton.jit
def _silu_gate(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * 2 * SIZE + column, column < SIZE).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * SIZE + column, column < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + column, gate * tl.sigmoid(gate) * up, column < SIZE)
