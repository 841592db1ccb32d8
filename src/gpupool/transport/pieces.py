"""Cutting messages into pieces, choosing which goes next, and joining them again. No I/O.

A piece is a header (is it the last, and the number of its message) and then bytes. Every piece of a
message but its last is full.
"""

import struct
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from gpupool.errors import GpupoolError

PIECE_BYTES = 64 * 1024
QUEUE_BYTES = 256 * 1024 * 1024

_HEADER = struct.Struct(">BI")
PAYLOAD_BYTES = PIECE_BYTES - _HEADER.size

# A lane keeps its messages in order. These two go first, in this order; all others take turns.
CONTROL = "control"
TOKENS = "tokens"


class LinkError(GpupoolError):
    """The connection is of no more use: it closed, fell silent, or carried something malformed."""


@dataclass(slots=True)
class _Message:
    number: int
    data: bytes
    sent: int = 0


class _Lanes:
    """Lanes that take turns, a piece at a time, and share a bound on their bytes."""

    def __init__(self, capacity: int) -> None:
        self.queues: dict[Hashable, deque[_Message]] = {}
        self.room = capacity

    def take(self) -> bytes:
        lane = next(iter(self.queues))
        queue = self.queues.pop(lane)
        message = queue[0]
        payload = message.data[message.sent : message.sent + PAYLOAD_BYTES]
        message.sent += len(payload)
        last = message.sent == len(message.data)
        if last:
            queue.popleft()
            self.room += len(message.data)
        if queue:
            self.queues[lane] = queue
        return _HEADER.pack(last, message.number) + payload

    def drop(self, lane: Hashable) -> None:
        for message in self.queues.pop(lane, ()):
            if message.sent:
                self.queues[lane] = deque([message])
            else:
                self.room += len(message.data)


class Outbox:
    """Messages that wait to be sent: at most `capacity` bytes, of which the urgent lanes have their own."""

    def __init__(self, capacity: int = QUEUE_BYTES) -> None:
        share = capacity // 16
        self._urgent: dict[Hashable, _Lanes] = {CONTROL: _Lanes(share), TOKENS: _Lanes(share)}
        self._bulk = _Lanes(capacity - 2 * share)
        self._by_priority = (*self._urgent.values(), self._bulk)
        self._number = 0

    def put(self, data: bytes, lane: Hashable) -> bool:
        """False if there is no room for it."""
        lanes = self._urgent.get(lane, self._bulk)
        if len(data) > lanes.room:
            return False
        lanes.room -= len(data)
        self._number = (self._number + 1) % 2**32
        lanes.queues.setdefault(lane, deque()).append(_Message(self._number, data))
        return True

    def holds(self, lane: Hashable) -> bool:
        return lane in self._urgent.get(lane, self._bulk).queues

    def drop(self, lane: Hashable) -> None:
        """Forget its messages, but for one that is begun, whose pieces the other side would keep for ever."""
        self._urgent.get(lane, self._bulk).drop(lane)

    def take(self) -> bytes | None:
        """The next piece to send, if there is one."""
        for lanes in self._by_priority:
            if lanes.queues:
                return lanes.take()
        return None


class Assembler:
    """Joins pieces into messages, holding at most `capacity` bytes of unfinished ones."""

    def __init__(self, capacity: int = QUEUE_BYTES) -> None:
        self._unfinished: dict[int, list[bytes]] = {}
        self._room = capacity // PAYLOAD_BYTES  # pieces

    def feed(self, piece: bytes) -> bytes | None:
        """The message that this piece completes, if it does. Raises `LinkError`."""
        if not _HEADER.size <= len(piece) <= PIECE_BYTES:
            raise LinkError(f"a piece has {len(piece)} bytes")
        last, number = _HEADER.unpack_from(piece)
        payload = piece[_HEADER.size :]
        if last == 1:
            earlier = self._unfinished.pop(number, ())
            self._room += len(earlier)
            return b"".join((*earlier, payload))
        if last != 0 or len(piece) != PIECE_BYTES:
            raise LinkError("a piece is malformed")
        if not self._room:
            raise LinkError("the unfinished messages are too large")
        self._room -= 1
        self._unfinished.setdefault(number, []).append(payload)
        return None
