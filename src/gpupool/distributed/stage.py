"""A stage: it maps hidden states to hidden states, stores the pages that steps name, and decides nothing."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

import torch

from gpupool.distributed.member import Member
from gpupool.distributed.parcel import BadParcel, Parcel, check_step, pack, unpack
from gpupool.distributed.seat import Seat
from gpupool.host.logs import trace
from gpupool.protocol.timing import Timing
from gpupool.runtime.device import memory_errors
from gpupool.runtime.paged_model import PagedModel
from gpupool.runtime.sampler import take_rows
from gpupool.runtime.step import Step
from gpupool.runtime.tiers.moves import Moves

log = logging.getLogger(__name__)

_MOST_WAITING = 256  # steps. No head has nearly so many in flight


class Stage(Member):
    def __init__(self, model: PagedModel, weights: str, on_exit: Callable[[], None], timing: Timing) -> None:
        super().__init__(model, weights, on_exit, timing)
        self._waiting: SimpleQueue[tuple[Seat, bytes] | None] = SimpleQueue()
        # The latest step's seat and number. Not its epoch, since a restarted server counts those anew.
        self._last: tuple[Seat | None, int] = None, 0
        self._thread = threading.Thread(target=self._main, name="stage", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Free the memory, after the step in hand."""
        self.leave()
        self._waiting.put(None)
        self._thread.join()
        self.model.close()
        self._on_exit()

    def take(self, seat: Seat, step: bytes) -> None:
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put((seat, step))
        else:
            seat.break_ring(seat.before, "sent too many steps at once")

    def _main(self) -> None:
        torch.set_num_threads(self.model.threads)
        try:
            while item := self._waiting.get():
                self._serve(*item)
        except BaseException as error:
            log.exception("The stage broke down")
            self._break_down(error, "broke down in a step")

    def _serve(self, seat: Seat, data: bytes) -> None:
        if not seat.live:
            return
        try:
            with memory_errors():
                seat.send(pack(self._run(seat, data)))
        except BadParcel as error:
            seat.break_ring(seat.before, f"sent a bad step: {error}")
        except torch.OutOfMemoryError:
            seat.break_ring(seat.index, "ran out of memory")

    def _run(self, seat: Seat, data: bytes) -> Parcel:
        model = self.model
        parcel = unpack(data, seat.before, model.info.hidden_size)
        if seat is self._last[0] and parcel.number <= self._last[1]:
            raise BadParcel(f"its number is {parcel.number}, after {self._last[1]}")
        check_step(parcel, model.pages, model.spec.context)
        if seat is not self._last[0]:
            self.enter_tiers(seat.ring)
        self._last = seat, parcel.number
        is_last = seat.index == len(seat.ring.members) - 1
        if so_far := parcel.receipt:
            moves = parcel.step.moves or Moves()
            receipt = so_far.then(self.restore(moves._replace(wanted=moves.wanted[: len(so_far.tiers)])))
            return parcel._replace(step=Step([], []) if is_last else parcel.step, receipt=receipt)
        for label in parcel.step.labels:
            trace(
                "stage.started", label, layers=(model.layers.start, model.layers.stop), epoch=seat.ring.epoch
            )
        parcel = self.advance(parcel, parcel.states, seat.index)
        if not is_last:
            return parcel
        return parcel._replace(step=Step([], []), states=take_rows(parcel.states, parcel.step.output_rows))
