"""Replays decoding steps as CUDA graphs, since their kernels take longer to launch than to run."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from gpupool.runtime.cuda.attention import SpanTables, token_spans
from gpupool.runtime.device import upload
from gpupool.runtime.pages import pages_for
from gpupool.runtime.step import GRAPH_ROWS, SHORT_SPAN, Step

SIZES = (1, 2, 4, 8, 16, 32, 48, GRAPH_ROWS)  # rows. A step is padded to the next
ROWS = SIZES[-1]


class StepInputs(NamedTuple):
    """All that the layers read of a step, on the device."""

    positions: torch.Tensor
    slots: torch.Tensor
    tables: SpanTables

    @classmethod
    def of(cls, step: Step, device: torch.device) -> "StepInputs":
        layout = step.layout
        positions, slots = (upload(rows, torch.int32, device) for rows in (layout.positions, layout.slots))
        return cls(positions, slots, SpanTables.of(layout, device))


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since torch keeps a workspace on the card for each stream that ever multiplied."""
    return torch.cuda.Stream(device)


class DecodeGraphs:
    """A graph reads fixed addresses, so each step is copied into one buffer, in one transfer.

    The buffer holds ROWS each of positions and slots, ROWS spans of four numbers, then the page tables.
    """

    def __init__(
        self,
        run: Callable[[StepInputs, torch.Tensor], None],
        hidden_size: int,
        context: int,
        device: torch.device,
    ) -> None:
        """`run` takes a step's hidden states through the layers, in place."""
        self._blank = np.zeros(6 * ROWS, dtype=np.int32)
        self._blank[ROWS : 2 * ROWS] = -1  # a padding row stores nothing
        self._buffer = torch.zeros(6 * ROWS + ROWS * pages_for(context), dtype=torch.int32, device=device)
        self._buffer[: 6 * ROWS] = torch.from_numpy(self._blank)
        self._hidden = torch.zeros(ROWS, hidden_size, device=device)
        positions, slots, spans, pages = self._buffer.tensor_split((ROWS, 2 * ROWS, 6 * ROWS))
        spans = spans.view(ROWS, 4)

        self._graphs = {size: torch.cuda.CUDAGraph() for size in SIZES}
        pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(device)
        for size in reversed(SIZES):  # the smaller ones then reuse the largest one's memory
            inputs = StepInputs(positions[:size], slots[:size], SpanTables(spans[:size], spans[:0], 0, pages))
            run(inputs, self._hidden[:size])  # compiles the kernels, which a capture may not do
            with torch.cuda.graph(self._graphs[size], pool, stream, capture_error_mode="thread_local"):
                run(inputs, self._hidden[:size])

    def covers(self, step: Step) -> bool:
        return len(step.layout.positions) <= ROWS and all(span.length <= SHORT_SPAN for span in step.spans)

    def replay(self, step: Step, hidden: torch.Tensor) -> torch.Tensor:
        layout, rows = step.layout, len(hidden)
        staged = np.concatenate((self._blank, layout.pages))
        staged[:rows] = layout.positions
        staged[ROWS : ROWS + rows] = layout.slots
        staged[2 * ROWS : 2 * ROWS + 4 * rows] = token_spans(layout).ravel()
        self._buffer[: len(staged)].copy_(torch.from_numpy(staged).pin_memory(), non_blocking=True)
        self._hidden[:rows] = hidden
        self._graphs[SIZES[bisect_left(SIZES, rows)]].replay()
        return self._hidden[:rows].clone()
