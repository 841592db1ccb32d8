"""What a head and a stage have in common: some layers, and a seat in one ring at a time."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from gpupool.distributed.parcel import Parcel, is_finite
from gpupool.distributed.seat import Seat
from gpupool.protocol.rings import BlockRange, Part, Ring, RingReport
from gpupool.protocol.timing import Timing
from gpupool.runtime.executor import run_shards
from gpupool.runtime.paged_model import PagedModel
from gpupool.runtime.step import PAGE_SIZE, Span, Step
from gpupool.runtime.tiers.moves import Moves, Receipt

# Bytes of weights and pages a second, counted once for each row. No machine that still works is this slow.
_SLOWEST_CPU, _SLOWEST_CARD = 2e9, 1e11
_SLOWEST_DISK = 1e6  # bytes a second, likewise
_LEAST_ROWS = 8  # reading the weights once takes as long as multiplying this many


class Member(ABC):
    def __init__(self, model: PagedModel, weights: str, on_exit: Callable[[], None], timing: Timing) -> None:
        """`weights` names the checkpoint. `on_exit` is called once it has stopped, or broken down."""
        info, layers = model.info, model.layers
        self.model = model
        self.error: BaseException | None = None  # why it broke down
        self.part = Part(
            BlockRange(layers.start, layers.stop),
            model.spec.layers,
            model.pages * PAGE_SIZE,
            " ".join(filter(None, (weights, info.dtype, info.quantization))),
        )
        self._timing = timing
        self._on_exit = on_exit
        self._seat: Seat | None = None
        self._beats_left: list[int] = []  # for the step in hand, if there is one

    def join(
        self, ring: Ring, index: int, send: Callable[[bytes], None], report: Callable[[RingReport], None]
    ) -> None:
        self.leave()
        self._seat = Seat(ring, index, send, report, self, self._timing)
        self._seat.begin(self.part)

    def leave(self) -> None:
        seat, self._seat = self._seat, None
        if seat:
            seat.leave()

    def receive(self, hop: bytes) -> None:
        if seat := self._seat:
            seat.receive(hop)

    @torch.inference_mode()
    def advance(self, parcel: Parcel, hidden: torch.Tensor | None, index: int) -> Parcel:
        """Run this member's layers on `hidden`, or else on the step's tokens. `index` is its place."""
        parcel = parcel._replace(states=self._forward(parcel.step, hidden))
        if parcel.spoiled_by is not None or parcel.overflowed or is_finite(parcel.states):
            return parcel
        if self._overflows(parcel.step, hidden):  # the sampler then fails only the rows that have it
            return parcel._replace(overflowed=True)
        return parcel._replace(spoiled_by=index)

    def restore(self, moves: Moves) -> Receipt:
        tiers = self.model.tiers
        with self._within(2 * self._timing.silence + len(moves.wanted) * tiers.page_bytes / _SLOWEST_DISK):
            return tiers.move(moves)

    def enter_tiers(self, ring: Ring) -> None:
        """Before a ring's first step. Only the same machines, in the same places, find its pages again."""
        self.model.tiers.enter(repr([(each.worker, each.part.layers) for each in ring.members]))

    def beat(self, seat: Seat) -> None:
        if left := self._beats_left:
            left[0] -= 1
            if left[0] == -1:  # the thread cannot be had back, so only a new process will do
                self._break_down(
                    TimeoutError("a step passed its deadline"), "did not finish a step by its deadline"
                )

    def closed(self, seat: Seat) -> None:  # noqa: B027 (only a head hears this)
        pass

    @abstractmethod
    def take(self, seat: Seat, step: bytes) -> None: ...

    def ended(self, seat: Seat) -> None:  # noqa: B027 (a stage has nothing to end)
        pass

    def _forward(self, step: Step, hidden: torch.Tensor | None) -> torch.Tensor:
        """Within the step's deadline. The result is in RAM."""
        with self._within(self._deadline(step)):
            if step.moves:
                self.model.tiers.move(step.moves)
            return run_shards(self.model.shards, step, hidden).cpu()

    def _overflows(self, step: Step, hidden: torch.Tensor | None) -> bool:
        """Whether the step's input causes its NaN, as a prompt can in 16 bits, and not this machine.

        A faulty card gives another result the second time. Spoilt weights or kernels fail on mild input too.
        """
        if is_finite(self._forward(replace(step, moves=None), hidden)):
            return False
        lent = [
            (block[:, 0], block[:, 0].clone()) for each in self.model.shards for block in each.pool.blocks
        ]
        mild = torch.randn(PAGE_SIZE, self.model.info.hidden_size, generator=torch.Generator().manual_seed(0))
        try:
            return is_finite(self._forward(Step([Span(0, PAGE_SIZE, array("i", [0]))], []), mild))
        finally:
            for page, contents in lent:
                page.copy_(contents)

    @contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        self._beats_left = [self._timing.beats(seconds)]
        try:
            yield
        finally:
            self._beats_left = []

    def _break_down(self, error: BaseException, trouble: str) -> None:
        self.error = error
        if seat := self._seat:
            seat.break_ring(seat.index, trouble)
        self._on_exit()

    def _deadline(self, step: Step) -> float:
        model = self.model
        rows = _LEAST_ROWS + sum(span.length for span in step.spans)
        attended = sum(span.length * (span.start + span.length) for span in step.spans)
        work = rows * model.spec.weight_bytes(model.layers)
        work += attended * 4 * model.info.hidden_size * len(model.layers)
        slowest = _SLOWEST_CARD if model.shards[-1].device.type == "cuda" else _SLOWEST_CPU
        return 2 * self._timing.silence + work / slowest
