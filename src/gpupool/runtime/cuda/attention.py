"""Launches paged attention for a step."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv, next_power_of_2

from gpupool.runtime.attention import AttentionRule, PagedAttention
from gpupool.runtime.cuda import attention_kernels as kernels
from gpupool.runtime.device import is_before_ampere, upload
from gpupool.runtime.step import SHORT_SPAN, Layout, Step

MAX_SPLITS = 32
MIN_SPLITS = 4  # so that one long history among short ones is not left to a single program
PROGRAMS = 512  # enough to fill the largest cards
# Bytes of keys in a block. With the values, the queries and pipelining, a gaming card's 99 KiB is enough.
KEY_BLOCK_BYTES = 16384


class SpanTables(NamedTuple):
    """A step's spans on the device, in the layout's form."""

    tokens: torch.Tensor  # each token of the short spans, as a span of its own. A length of 0 is padding
    chunks: torch.Tensor  # the long spans
    longest: int
    pages: torch.Tensor

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> "SpanTables":
        lengths = layout.spans[:, 1]
        tokens, chunks, pages = (
            upload(table, torch.int32, device)
            for table in (
                token_spans(layout)[np.repeat(lengths <= SHORT_SPAN, lengths)],
                layout.spans[lengths > SHORT_SPAN],
                layout.pages,
            )
        )
        return cls(tokens, chunks, int(lengths.max()), pages)


def token_spans(layout: Layout) -> NDArray[np.int32]:
    """[rows, 4]: every token as a span of its own."""
    spans = np.repeat(layout.spans, layout.spans[:, 1], axis=0)
    spans[:, 0], spans[:, 1], spans[:, 2] = np.arange(len(spans)), 1, layout.positions
    return spans


def attend(cache: torch.Tensor, query: torch.Tensor, tables: SpanTables, rule: AttentionRule) -> torch.Tensor:
    """[rows, heads, head size], in and out. Within a row the query is contiguous."""
    _, heads, head_dim = query.shape
    kv_heads = cache.shape[2]
    group, block_d = heads // kv_heads, max(next_power_of_2(head_dim), 16)
    # Without tensor cores, blocks are widened to float32, and such a card has only 64 KiB for them.
    width = 4 if is_before_ampere(cache.device) else cache.element_size()
    block_n = min(max(KEY_BLOCK_BYTES // (block_d * width), 16), 64)
    out = query.new_empty(query.shape)

    def launch(spans: torch.Tensor, target: torch.Tensor, parts: int, block_m: int, split: bool) -> None:
        kernels.attend[(parts, kv_heads, len(spans))](
            *(query, cache, spans, tables.pages, rule.sinks, target, query.stride(0), rule.scale),
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            WINDOW=rule.window or 0,
            SOFTCAP=rule.softcap or 0,
            SPLIT=split,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_D=block_d,
            num_warps=8 if block_m > 64 else 4,
            num_stages=2,
        )

    if count := len(tables.tokens):
        splits = min(max(PROGRAMS // (count * kv_heads), MIN_SPLITS), MAX_SPLITS)
        partials = query.new_empty((count, heads, splits, head_dim + 2), dtype=torch.float32)
        launch(tables.tokens, partials, splits, max(next_power_of_2(group), 16), split=True)
        kernels.merge[(heads, count)](
            partials, tables.tokens, out, splits, HEAD_DIM=head_dim, BLOCK_S=MAX_SPLITS, BLOCK_D=block_d
        )
    if len(tables.chunks):
        block_m = max(next_power_of_2(group), block_n)
        launch(tables.chunks, out, cdiv(tables.longest, block_m // group), block_m, split=False)
    return out


class TritonAttention(PagedAttention):
    """The same kernels for transformers' own layers."""

    def __init__(self, step: Step, device: torch.device) -> None:
        super().__init__(step, device)
        self._tables = SpanTables.of(step.layout, device)

    def attend(self, cache: torch.Tensor, query: torch.Tensor, rule: AttentionRule) -> torch.Tensor:
        with torch.cuda.device_of(cache):
            return attend(cache, query.to(cache.dtype).contiguous(), self._tables, rule)
