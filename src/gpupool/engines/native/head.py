"""The head of a ring: a step loop for each epoch, over the same first layers."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpupool.distributed.executor import RingExecutor
from gpupool.distributed.member import Member
from gpupool.distributed.seat import Seat
from gpupool.engines.failures import UNLOADED
from gpupool.engines.native.loop import StepLoop
from gpupool.engines.native.model import TextModel
from gpupool.protocol.events import Failed
from gpupool.protocol.timing import Timing
from gpupool.runtime.paged_model import PagedModel
from gpupool.runtime.step import PAGE_SIZE

_RING_ENDED = Failed("interrupted", "A machine that held some of the model's layers was lost or replaced.")


class _Epoch(NamedTuple):
    seat: Seat
    executor: RingExecutor
    loop: StepLoop


class Head(Member):
    """When a ring ends, so do its tasks, and dispatch resumes them on the next as it would on any worker.

    The head could keep them, but only dispatch knows whether the new members may see them.
    """

    def __init__(
        self, model: PagedModel, weights: str, on_exit: Callable[[], None], timing: Timing, text: TextModel
    ) -> None:
        super().__init__(model, weights, on_exit, timing)
        self.text = text
        self._epoch: _Epoch | None = None  # the latest whose ring closed
        self._changing = threading.Lock()  # held while the shards pass from one loop to the next
        self._starting = threading.Lock()  # so that a ring's end either finds its loop, or forestalls it

    @property
    def loop(self) -> StepLoop | None:
        """While a ring is closed."""
        return epoch.loop if (epoch := self._epoch) and epoch.seat.live else None

    def start(self) -> None:
        """Nothing runs until a ring closes."""

    def stop(self) -> None:
        if epoch := self._epoch:
            epoch.loop.end(UNLOADED)
        self.leave()
        with self._changing:
            if self._epoch:
                self._epoch.loop.stop()
            self._epoch = None
            self.model.close()
        self._on_exit()

    def closed(self, seat: Seat) -> None:
        threading.Thread(target=self._open, args=(seat,), name="ring opening", daemon=True).start()

    def take(self, seat: Seat, step: bytes) -> None:
        if (epoch := self._epoch) and epoch.seat is seat:
            epoch.executor.take(step)

    def ended(self, seat: Seat) -> None:
        with self._starting:
            if (epoch := self._epoch) and epoch.seat is seat:
                epoch.loop.end(_RING_ENDED)

    def _open(self, seat: Seat) -> None:
        with self._changing:
            if not seat.live:
                return
            if last := self._epoch:
                last.loop.stop()  # its ring has ended, but it may be in the middle of a step
            parts = [member.part for member in seat.ring.members]
            executor = RingExecutor(self, seat)
            runner = self.model.lead(
                executor,
                pages=max(min(part.tokens for part in parts) // PAGE_SIZE, 1),
                max_batch=min(part.seats or self.model.info.max_batch for part in parts),
                bounds=(0, *(part.layers.end for part in parts)),
            )

            def exited() -> None:
                if loop.error:
                    self._break_down(loop.error, "broke down in a step")

            loop = StepLoop(runner, replace(self.text, context=runner.info.context), exited, executor.wake)
            with self._starting:
                if seat.live:
                    loop.start()
                    self._epoch = _Epoch(seat, executor, loop)
        seat.report_closed()
