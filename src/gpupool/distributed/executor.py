"""The executor of a split model: the head's own layers, then once round the ring."""

import threading
from collections import deque
from typing import NamedTuple

import torch

from gpupool.distributed.member import Member
from gpupool.distributed.parcel import BadParcel, Parcel, pack, unpack
from gpupool.distributed.seat import Seat
from gpupool.runtime.executor import read_out
from gpupool.runtime.step import Step
from gpupool.runtime.tiers.moves import Receipt


class _Trip(NamedTuple):
    number: int
    rows: int  # that come back
    logits: bool  # False for a session's step


class RingExecutor:
    """It serves one epoch. Once the ring is broken no step comes back, and `wait` returns only on `wake`."""

    def __init__(self, head: Member, seat: Seat) -> None:
        self.depth = len(seat.ring.members)  # a step for each to work on
        self._head = head
        self._seat = seat
        self._no_rows = torch.empty(0, head.model.info.hidden_size)
        self._number = 0
        self._changed = threading.Condition()  # guards the next three
        self._away: deque[_Trip] = deque()
        self._back: deque[tuple[_Trip, Parcel]] = deque()
        self._woken = False
        head.enter_tiers(seat.ring)

    def submit(self, step: Step, hidden: torch.Tensor | None = None) -> None:
        parcel = Parcel(self._number + 1, step, self._no_rows)
        if step.moves and not step.spans:
            data = pack(parcel._replace(receipt=self._head.restore(step.moves)))
        else:
            data = pack(self._head.advance(parcel, hidden, 0))
        self._number += 1
        with self._changed:
            self._away.append(_Trip(self._number, len(step.output_rows), hidden is None))
        self._seat.send(data)

    def wake(self) -> None:
        """End the `wait` in hand, or else the next. From any thread."""
        with self._changed:
            self._woken = True
            self._changed.notify()

    def wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._back or self._woken)
            self._woken = False
            return bool(self._back)

    @torch.inference_mode()
    def collect(self) -> torch.Tensor:
        with self._changed:
            trip, parcel = self._back.popleft()
        return read_out(self._head.model.shards[0], parcel.states, logits=trip.logits)

    def receipt(self) -> Receipt:
        with self._changed:
            return self._back.popleft()[1].receipt or Receipt()

    def take(self, data: bytes) -> None:
        """A step has come round."""
        seat = self._seat
        try:
            parcel = unpack(data, seat.before, self._head.model.info.hidden_size)
            with self._changed:
                trip = self._away.popleft() if self._away else None
            if trip is None or (trip.number, trip.rows) != (parcel.number, len(parcel.states)):
                raise BadParcel("it is not the one that is due")
        except BadParcel as error:
            seat.break_ring(seat.before, f"sent a bad step: {error}")
            return
        if trip.logits and parcel.spoiled_by is not None:  # a session's step only fails, by itself
            seat.break_ring(parcel.spoiled_by, "returned values that are not finite")
            return
        with self._changed:
            self._back.append((trip, parcel))
            self._changed.notify()
