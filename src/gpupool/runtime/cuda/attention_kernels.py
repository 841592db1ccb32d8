"""Triton kernels for paged attention."""

import triton
import triton.language as tl

from gpupool.runtime.step import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet gives zeros and not NaN


@triton.jit
def attend(
    query: tl.tensor,  # [rows, heads, head size], with any row stride
    cache: tl.tensor,
    spans: tl.tensor,  # as in a step's layout
    pages: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,  # [rows, heads, head size]; or with SPLIT, float32 [spans, heads, splits, head size + 2]
    query_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,  # 0: none
    SOFTCAP: tl.constexpr,  # 0: none
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes all the query heads that share a KV head, so that each key is read once.

    The grid is (part, KV head, span). A part is a tile of a span's tokens; or with SPLIT, where each span
    is one token, a stretch of its history, which `merge` then joins with the others.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = BLOCK_M // GROUP
    part, parts = tl.program_id(0), tl.num_programs(0)
    kv_head, span = tl.program_id(1), tl.program_id(2)
    first_row, length = tl.load(spans + span * 4), tl.load(spans + span * 4 + 1)
    start, first_page = tl.load(spans + span * 4 + 2), tl.load(spans + span * 4 + 3)
    skip = 0 if SPLIT else (parts - 1 - part) * TOKENS  # late tiles have the most work, so they go first
    if skip >= length:
        return
    length = tl.minimum(length - skip, TOKENS)
    start += skip
    high = start + length
    low = tl.maximum(start + 1 - WINDOW, 0) // BLOCK_N * BLOCK_N if WINDOW else start * 0
    if SPLIT:
        stretch = tl.cdiv(high - low, parts * BLOCK_N) * BLOCK_N
        low += part * stretch
        high = tl.minimum(high, low + stretch)

    token = tl.arange(0, BLOCK_M) // GROUP
    head = kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    row = (first_row + skip + token).to(tl.int64)
    dim = tl.arange(0, BLOCK_D)[None, :]
    real = (token < length)[:, None] & (dim < HEAD_DIM)
    q = tl.load(query + (row * query_stride + head * HEAD_DIM)[:, None] + dim, real, 0.0)

    # The running softmax, in powers of two.
    peak = tl.full([BLOCK_M], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    weighted = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head).to(tl.float32) * LOG2_E
        total += tl.where(part == 0, 1.0, 0.0) if SPLIT else 1.0
    for block in range(low, high, BLOCK_N):
        position = block + tl.arange(0, BLOCK_N)
        page = tl.load(pages + first_page + position // PAGE, position < high, 0).to(tl.int64)
        keys = cache + (((page * 2 * KV_HEADS + kv_head) * PAGE + position % PAGE) * HEAD_DIM)[:, None] + dim
        written = (position < high)[:, None] & (dim < HEAD_DIM)
        scores = tl.dot(q, tl.trans(tl.load(keys, written, 0.0)), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        distance = (start + token)[:, None] - position[None, :]
        visible = (distance >= 0) & (distance < WINDOW) if WINDOW else distance >= 0
        scores = tl.where(visible, scores * LOG2_E, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(keys + KV_HEADS * PAGE * HEAD_DIM, written, 0.0)
        weighted = tl.dot(shares.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(shares, 1)
        peak = new_peak

    if SPLIT:
        partial = out + ((span * HEADS + head) * parts + part) * (HEAD_DIM + 2)
        tl.store(partial[:, None] + dim, weighted, real)
        tl.store(partial + HEAD_DIM, peak, token < length)
        tl.store(partial + HEAD_DIM + 1, total, token < length)
    else:
        tl.store(out + ((row * HEADS + head) * HEAD_DIM)[:, None] + dim, weighted / total[:, None], real)


@triton.jit(do_not_specialize=["splits"])
def merge(
    partials: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    splits: int,
    HEAD_DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Joins the stretches of a split `attend`. The grid is (head, span)."""
    head, heads, span = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    if tl.load(spans + span * 4 + 1) == 0:
        return
    split, dim = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    partial = partials + ((span * heads + head) * splits + split) * (HEAD_DIM + 2)
    weighted = tl.load(partial[:, None] + dim, (split < splits)[:, None] & (dim < HEAD_DIM), 0.0)
    peaks = tl.load(partial + HEAD_DIM, split < splits, LOWEST)
    totals = tl.load(partial + HEAD_DIM + 1, split < splits, 0.0)
    shares = tl.exp2(peaks - tl.max(peaks, 0))
    result = tl.sum(weighted * shares[:, None], 0) / tl.sum(totals * shares, 0)
    tl.store(out + (tl.load(spans + span * 4) * heads + head) * HEAD_DIM + dim, result, dim < HEAD_DIM)
