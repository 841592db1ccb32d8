"""Copies pages, as opaque bytes, between a device and RAM."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gpupool.runtime.device import upload
from gpupool.runtime.kv_pool import KVCachePool

Words = NDArray[np.int32]

_PIECE_BYTES = 32 << 20  # the most that a copy holds on a card
_MOST_PIECES = 8  # on their way from a card, each in pinned RAM


class Saved(NamedTuple):
    """A page of every layer, in RAM."""

    words: Words
    arrivals: Sequence[Future[None]] = ()  # a card's part is not there until these are done

    def read(self) -> Words:
        for arrival in self.arrivals:
            arrival.result()
        return self.words


class PageCopier:
    """One thread makes every call."""

    def __init__(self, pools: Sequence[KVCachePool]) -> None:
        blocks = [block for pool in pools for block in pool.blocks]
        self._parts = [(InRam if block.device.type == "cpu" else OnCard)(block) for block in blocks]
        self._ends = list(accumulate(block[:, 0].numel() for block in blocks))
        self.page_bytes = 4 * self._ends[-1]

    def save(self, pages: Sequence[int]) -> list[Saved]:
        """The pages may be overwritten at once. It does not wait for a card."""
        if not pages:
            return []
        saved = [np.empty(self._ends[-1], np.int32) for _ in pages]
        arrivals = [part.save(pages, shares) for part, shares in self._divide(saved)]
        return [Saved(words, [each[index] for each in arrivals if each]) for index, words in enumerate(saved)]

    def load(self, pages: Sequence[int], sources: Sequence[Words]) -> None:
        for part, shares in self._divide(sources):
            part.load(pages, shares)

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()

    def _divide(self, pages: Sequence[Words]) -> list[tuple["InRam | OnCard", list[Words]]]:
        """Each block, with its share of each page: [layers, words]."""
        return [
            (part, [words[start:end].reshape(part.layers, -1) for words in pages])
            for part, start, end in zip(self._parts, [0, *self._ends], self._ends, strict=False)
        ]


class InRam:
    """Through numpy, since torch would wake its threads beside the kernels' own."""

    def __init__(self, block: torch.Tensor) -> None:
        self.layers = len(block)
        self._block = block.numpy()

    def save(self, pages: Sequence[int], targets: Sequence[Words]) -> list[Future[None]]:
        for page, target in zip(pages, targets, strict=True):
            target[:] = self._block[:, page]
        return []

    def load(self, pages: Sequence[int], sources: Sequence[Words]) -> None:
        for page, source in zip(pages, sources, strict=True):
            self._block[:, page] = source

    def close(self) -> None:
        pass


class OnCard:
    """A step waits only for a copy within the card's memory.

    That copy crosses the bus on a stream of its own, into pinned RAM, and a thread takes it from there.
    """

    def __init__(self, block: torch.Tensor) -> None:
        self.layers = len(block)
        self._block = block
        self._piece = max(_PIECE_BYTES // (4 * block[:, 0].numel()), 1)  # pages
        self._stream = torch.cuda.Stream(block.device) if block.is_cuda else None
        self._gathered: torch.Tensor | None = None  # which that stream may still be reading
        # A thread begins on card 0, where a wait would take memory from a card that may not be lent.
        choose_card = partial(torch.cuda.set_device, block.device) if block.is_cuda else None
        self._unpacker = ThreadPoolExecutor(1, "page copies", choose_card)
        self._arrivals: deque[Future[None]] = deque()

    def save(self, pages: Sequence[int], targets: Sequence[Words]) -> list[Future[None]]:
        arrivals: list[Future[None]] = []
        for start in range(0, len(pages), self._piece):
            if len(self._arrivals) == _MOST_PIECES:  # only in a long prefill is the oldest not yet done
                self._arrivals.popleft().result()
            piece = slice(start, start + self._piece)
            self._arrivals.append(self._unpacker.submit(_unpack, *self._send(pages[piece]), targets[piece]))
            arrivals += [self._arrivals[-1]] * len(pages[piece])
        return arrivals

    @torch.inference_mode()
    def load(self, pages: Sequence[int], sources: Sequence[Words]) -> None:
        block = self._block
        for start in range(0, len(pages), self._piece):
            piece = slice(start, start + self._piece)
            shape = (self.layers, len(pages[piece]), block.shape[2])
            staged = torch.empty(shape, dtype=block.dtype, pin_memory=block.is_cuda)
            np.stack(sources[piece], axis=1, out=staged.numpy())
            ids = upload(pages[piece], torch.int64, block.device)
            block[:, ids] = staged.to(block.device, non_blocking=block.is_cuda)

    def close(self) -> None:
        self._unpacker.shutdown()

    def _send(self, pages: Sequence[int]) -> tuple[torch.Tensor, Callable[[], None]]:
        """[layers, pages, words] in RAM, and what waits until they are there."""
        block, side = self._block, self._stream
        ids = upload(pages, torch.int64, block.device)
        if side is None:  # Apple's GPU has no streams, and no bus to cross
            return block.index_select(1, ids).cpu(), lambda: None
        main = torch.cuda.current_stream(block.device)
        main.wait_stream(side)  # before the last piece's memory can be used again
        self._gathered = None
        self._gathered = block.index_select(1, ids)
        staged = torch.empty(self._gathered.shape, dtype=block.dtype, pin_memory=True)
        side.wait_stream(main)
        with torch.cuda.device(block.device), torch.cuda.stream(side):  # the latter alone would wake card 0
            staged.copy_(self._gathered, non_blocking=True)
            arrived = torch.cuda.Event(blocking=True)
            arrived.record(side)
        return staged, arrived.synchronize


def _unpack(staged: torch.Tensor, wait: Callable[[], None], targets: Sequence[Words]) -> None:
    wait()
    for target, source in zip(targets, staged.numpy().swapaxes(0, 1), strict=True):
        target[:] = source
