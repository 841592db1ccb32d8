"""Paged attention in plain torch: it runs anywhere, and the tuned kernels are checked against it."""

import math
from dataclasses import dataclass

import torch

from gpupool.runtime.device import upload
from gpupool.runtime.step import PAGE_SIZE, Step

MAX_SCORES = 2**25  # attention scores held at once


@dataclass(frozen=True)
class AttentionRule:
    scale: float
    window: int | None = None  # a token sees this many positions, its own among them
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [heads]: a score that takes part in the softmax and has no value


class PagedAttention:
    """One step's attention, for each layer in turn. `cache` is a layer's tensor in the `KVCachePool`."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self._spans = step.layout.spans.tolist()
        slots = upload(step.layout.slots, torch.int64, device)
        self._slots = slots // PAGE_SIZE, slots % PAGE_SIZE
        self._pages = upload(step.layout.pages, torch.int32, device)

    def store(self, cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """Both are [rows, kv heads, head size]."""
        pages, offsets = self._slots
        cache[pages, :, :, offsets] = torch.stack((key, value), dim=1).to(cache.dtype)

    def attend(self, cache: torch.Tensor, query: torch.Tensor, rule: AttentionRule) -> torch.Tensor:
        """[rows, heads, head size], in and out."""
        result = query.new_empty(query.shape)
        for first_row, length, start, first_page in self._spans:
            end = start + length
            skipped = max(start + 1 - (rule.window or end), 0) // PAGE_SIZE  # pages behind the window
            pages = self._pages[first_page + skipped : first_page + math.ceil(end / PAGE_SIZE)]
            start -= skipped * PAGE_SIZE
            # [2, kv heads, positions, head size]
            history = cache.permute(1, 2, 0, 3, 4).index_select(2, pages).flatten(2, 3).float()
            piece = max(MAX_SCORES // (query.shape[1] * end), 1)
            for offset in range(0, length, piece):
                stop = min(offset + piece, length)
                rows = slice(first_row + offset, first_row + stop)
                keys, values = history[:, :, : start + stop]
                result[rows] = _attend(query[rows].float(), keys, values, rule)
        return result


def _attend(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: AttentionRule
) -> torch.Tensor:
    """The queries are those of the last positions."""
    rows, heads, head_dim = query.shape
    kv_heads, length, _ = keys.shape
    grouped = query.transpose(0, 1).reshape(kv_heads, -1, head_dim)
    scores = (grouped @ keys.mT).view(heads, rows, length).mul_(rule.scale)
    if rule.softcap:
        scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
    if rows > 1 or rule.window:
        positions = torch.arange(length, device=query.device)
        distance = positions[-rows:, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= (rule.window or length)), -math.inf)
    if rule.sinks is not None:
        scores = torch.cat((scores, rule.sinks.float().view(heads, 1, 1).expand(heads, rows, 1)), dim=2)
    weights = scores.softmax(dim=2)[..., :length]
    return (weights.reshape(kv_heads, -1, length) @ values).view(heads, rows, head_dim).transpose(0, 1)
