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
    def arrays(self) -> "tuple[array[int], array[int], array[int], array[int]]":
        """The fields of `Layout`, flat.

        A step's weights empty the processor's caches, and each numpy call then takes tens of microseconds.
        """
        positions, slots, table, pages = array("i"), array("i"), array("i"), array("i")
        for start, length, ids, _ in self.spans:
            table.extend((len(positions), length, start, len(pages)))
            pages.extend(ids)
            positions.extend(own := range(start, start + length))
            slots.extend([ids[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in own])
        return positions, slots, table, pages

    @cached_property
    def layout(self) -> Layout:
        positions, slots, table, pages = (np.frombuffer(each, dtype=np.int32) for each in self.arrays)
        return Layout(positions, slots, table.reshape(-1, 4), pages)

    def keeps_within(self, pages: int) -> bool:
        """Whether it names only the pages of a pool of this size."""
        return all(min(span.pages) >= 0 and max(span.pages) < pages for span in self.spans)

    @cached_property
    def output_rows(self) -> list[int]:
        """The rows that need logits."""
        rows: list[int] = []
        end = 0
        for span in self.spans:
            end += span.length
            rows.extend(range(end - span.outputs, end))
        return rows
