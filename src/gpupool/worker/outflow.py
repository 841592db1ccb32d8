"""Flow control for one task's events: which may be sent now, which wait, and when to give up. No I/O."""

from collections import deque

from gpupool.protocol.events import Event, Failed, Output
from gpupool.protocol.frames import WINDOW, AttemptId

MAX_BACKLOG = 65_536  # deltas that wait for a slow client
_UNREAD = Failed("timeout", "The client stopped reading the answer, or fell too far behind it.")


def _weight(event: Event) -> int:
    return len(event.body.deltas) if isinstance(event.body, Output) else 0


class Outflow:
    """Each method returns the events to send. A `Failed` needs no credit, but keeps its place in line."""

    def __init__(self, attempt: AttemptId, patience: int) -> None:
        """`patience` is how many beats to wait for a credit, or for the final event's acknowledgement."""
        self.final: Event | None = None  # once it has been sent
        self._attempt = attempt
        self._patience = patience
        self._limit = WINDOW
        self._sent = 0
        self._backlog: deque[Event] = deque()
        self._backlog_weight = 0
        self._waited_beats = 0

    @property
    def abandoned(self) -> bool:
        return self.final is not None and self._waited_beats > self._patience

    def add(self, event: Event) -> list[Event]:
        if self.final:
            return []
        self._backlog.append(event)
        self._backlog_weight += _weight(event)
        return self._time_out() if self._backlog_weight > MAX_BACKLOG else self._flush()

    def grant(self, limit: int) -> list[Event]:
        self._limit = max(self._limit, limit)
        return self._flush()

    def beat(self) -> list[Event]:
        if self.final or self._backlog:
            self._waited_beats += 1
        if self.final:
            return [self.final] if self._waited_beats > 1 else []
        return self._time_out() if self._waited_beats > self._patience else []

    def _flush(self) -> list[Event]:
        due = []
        while self._backlog and (self._sent < self._limit or isinstance(self._backlog[0].body, Failed)):
            event = self._backlog.popleft()
            self._backlog_weight -= _weight(event)
            self._sent += 1
            self._waited_beats = 0
            if event.final:
                self.final = event
            due.append(event)
        return due

    def _time_out(self) -> list[Event]:
        self._backlog = deque([Event(*self._attempt, self._sent, _UNREAD)])
        self._backlog_weight = 0
        return self._flush()
