"""A step: the pieces of several sequences that run through the model together."""

from array import array
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpupool.modelspec.footprint import PAGE_SIZE as PAGE_SIZE
from gpupool.runtime.tiers.moves import Moves

SHORT_SPAN = 8  # tokens. Up to here, as in decoding or checking a draft, each attends on its own on a card
GRAPH_ROWS = 64  # a card replays a step of short spans, and of so many rows at most, as a graph


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Each attends to its sequence's pages, up to its own position."""

    start: int  # position of the first token
    length: int
    pages: "array[int]"  # typecode "i": the sequence's page ids, for positions 0 to start + length at least
    outputs: int = 0  # how many of the last positions need logits


class Layout(NamedTuple):
    """A step as the flat arrays that kernels read. Row `r` is the step's `r`th token."""

    positions: NDArray[np.int32]  # [rows]
    slots: NDArray[np.int32]  # [rows]: page id * PAGE_SIZE + offset, where the row's key and value go
    spans: NDArray[np.int32]  # [spans, 4]: first row, length, start position, first index into `pages`
    pages: NDArray[np.int32]  # the page tables of all spans, end to end


@dataclass(frozen=True)
class Step:
    """A span may read pages that another span of the same step writes: a layer stores before it attends."""

    spans: list[Span]
    tokens: list[int]  # one for each row; empty where hidden states are the input
    layers: range | None = None  # whole shards, to which a step on hidden states may keep. None: all
    moves: Moves | None = None  # of pages, between the device and the tiers below it
    labels: set[str] = field(default_factory=set)  # of the requests whose first step this is

    @cached_property
    def layout(self) -> Layout:
        table, pages, rows = [], array("i"), 0
        for span in self.spans:
            table.append((rows, span.length, span.start, len(pages)))
            pages.extend(span.pages)
            rows += span.length
        spans = np.array(table, dtype=np.int32)
        page_ids = np.frombuffer(pages, dtype=np.int32)
        first_row, _, start, first_page = np.repeat(spans, spans[:, 1], axis=0).T
        positions = np.arange(rows, dtype=np.int32) - first_row + start
        slots = page_ids[first_page + positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        return Layout(positions, slots, spans, page_ids)

    @cached_property
    def output_rows(self) -> list[int]:
        """The rows that need logits."""
        rows: list[int] = []
        end = 0
        for span in self.spans:
            end += span.length
            rows.extend(range(end - span.outputs, end))
        return rows
