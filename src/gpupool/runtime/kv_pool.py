"""The storage behind KV pages. Which sequence owns which page is the scheduler's business."""

import torch

from gpupool.runtime.step import PAGE_SIZE


class KVCachePool:
    """Keys and values for a range of layers.

    Each layer's tensor is [pages, 2 (key, value), kv heads, PAGE_SIZE, head size]. A shard's kernels may
    order the last two axes as suits them. The memory is not cleared, so that RAM is spent only on pages
    that are used: a slot may hold anything, NaN too, until a step writes it.
    """

    def __init__(
        self,
        layers: range,
        pages: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.pages = pages
        shape = (pages, 2, kv_heads, PAGE_SIZE, head_dim)
        self.layout = f"{layers} {shape[1:]} {dtype}"
        # In one block, a page of every layer is copied by one kernel. Apple's GPU limits a block's size.
        counts = [1] * len(layers) if device.type == "mps" else [len(layers)]
        blocks = [torch.empty((count, *shape), dtype=dtype, device=device) for count in counts]
        self._layers = dict(zip(layers, (layer for block in blocks for layer in block.unbind()), strict=True))
        # The same memory as opaque words: [layers, pages, words].
        self.blocks = [block.flatten(2).view(torch.int32) for block in blocks]

    def __getitem__(self, layer: int) -> torch.Tensor:
        return self._layers[layer]
