"""One engine's seat in one ring: its hops in and out, and its watch on the member before."""

import logging
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

from gpupool.protocol.rings import HOP_BYTES, HOP_HEADER, Part, Ring, RingReport
from gpupool.protocol.timing import Timing

log = logging.getLogger(__name__)

_PIECE_BYTES = HOP_BYTES - HOP_HEADER.size
_MAX_STEP_BYTES = 2**29
_PROBES = 20  # in each beat, until one has come round


class _Kind(IntEnum):
    PULSE = 0  # a sign of life, for the next member alone
    PROBE = 1  # from the head, all the way round
    PIECE = 2
    LAST_PIECE = 3


class Occupant(Protocol):
    """No call may block."""

    def closed(self, seat: "Seat") -> None:
        """A head's probe has come round."""

    def take(self, seat: "Seat", step: bytes) -> None: ...

    def beat(self, seat: "Seat") -> None: ...

    def ended(self, seat: "Seat") -> None:
        """The ring is broken, or has been left."""


class Seat:
    """A step travels in pieces, so that on a slow link each is a sign of life. A lost piece shows."""

    def __init__(
        self,
        ring: Ring,
        index: int,
        send: Callable[[bytes], None],
        report: Callable[[RingReport], None],
        occupant: Occupant,
        timing: Timing,
    ) -> None:
        self.ring, self.index = ring, index
        self.before = (index - 1) % len(ring.members)
        self.live = True  # neither broken nor left
        self._send, self._report, self._occupant, self._timing = send, report, occupant, timing
        self._sending = threading.Lock()
        self._reporting = threading.Lock()
        self._left = threading.Event()
        self._closed = False
        self._sent = self._received = 0  # pieces
        self._pieces: list[bytes] = []
        self._silent_beats = 0

    def begin(self, part: Part) -> None:
        """`part` is what this engine really holds."""
        self._report(RingReport(self.ring.epoch, "joining"))
        if misfit := _misfit(self.ring, self.index, part):
            self.break_ring(*misfit)
        threading.Thread(target=self._watch, name="ring watch", daemon=True).start()
        if self.index == 0:
            threading.Thread(target=self._probe, name="ring probe", daemon=True).start()

    def leave(self) -> None:
        with self._reporting:
            self.live = False
        self._left.set()
        self._occupant.ended(self)

    def report_closed(self) -> None:
        with self._reporting:
            if self.live:
                self._report(RingReport(self.ring.epoch, "closed"))

    def break_ring(self, suspect: int | None, trouble: str) -> None:
        """`trouble` goes on from the suspect's name, if there is one."""
        problem = trouble if suspect is None else f"{self.ring.members[suspect].name} {trouble}"
        with self._reporting:
            if not self.live:
                return
            self.live = False
            self._report(RingReport(self.ring.epoch, "broken", suspect, problem))
        log.warning("The ring is broken: %r", problem)
        self._occupant.ended(self)

    def send(self, step: bytes) -> None:
        for start in range(0, len(step), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            self._emit(_Kind.PIECE if end < len(step) else _Kind.LAST_PIECE, step[start:end])

    def receive(self, hop: bytes) -> None:
        """From one thread."""
        if len(hop) < HOP_HEADER.size or not self.live:
            return
        epoch, kind, count = HOP_HEADER.unpack_from(hop)
        if epoch != self.ring.epoch or count < self._received:  # late, or repeated
            return
        self._silent_beats = 0
        if count > self._received:
            self.break_ring(None, f"a hop to {self.ring.members[self.index].name} was lost")
        elif kind in (_Kind.PIECE, _Kind.LAST_PIECE):
            self._received += 1
            self._pieces.append(hop[HOP_HEADER.size :])
            if len(self._pieces) * _PIECE_BYTES > _MAX_STEP_BYTES:
                self.break_ring(self.before, "sent a step that is too large")
            elif kind == _Kind.LAST_PIECE:
                step, self._pieces = b"".join(self._pieces), []
                self._occupant.take(self, step)
        elif kind == _Kind.PROBE and self.index:
            self._emit(_Kind.PROBE)
        elif kind == _Kind.PROBE and not self._closed:
            self._closed = True
            self._occupant.closed(self)

    def _emit(self, kind: _Kind, piece: bytes = b"") -> None:
        with self._sending:
            if not self._left.is_set():
                self._send(HOP_HEADER.pack(self.ring.epoch, kind, self._sent) + piece)
                self._sent += bool(piece)

    def _probe(self) -> None:
        while self.live and not self._closed:
            self._emit(_Kind.PROBE)
            self._left.wait(self._timing.beat / _PROBES)

    def _watch(self) -> None:
        """Pulses go on after a break, or the next member would blame this one."""
        timing = self._timing
        while not self._left.wait(timing.beat):
            self._emit(_Kind.PULSE)
            self._silent_beats += 1
            if self._silent_beats > timing.beats(timing.silence):
                self.break_ring(self.before, f"sent nothing for {timing.silence:g} s")
            self._occupant.beat(self)


def _misfit(ring: Ring, index: int, own: Part) -> tuple[int | None, str] | None:
    """The member that does not fit the ring, and why. The head's weights are the standard."""
    parts = [own if at == index else member.part for at, member in enumerate(ring.members)]
    stated = ring.members[index].part
    if own.layers != stated.layers or own.tokens < stated.tokens:
        return None, f"{ring.members[index].name} no longer holds what the ring was made for"
    end = 0
    for at, part in enumerate(parts):
        if part.weights != parts[0].weights:
            return at, f"has other weights ({part.weights}) than the head ({parts[0].weights})"
        if part.layers.start != end:
            return at, f"holds layers from {part.layers.start}, where the ring needs them from {end}"
        end = part.layers.end
    return None if end == own.of else (None, f"no member holds layers {end}:{own.of}")
