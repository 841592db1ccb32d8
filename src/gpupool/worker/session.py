"""A worker's tasks during one connection to its server: admission, credits and acknowledgements."""

import asyncio
from typing import Literal

from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.frames import (
    AttemptId,
    Credit,
    Events,
    Load,
    Release,
    Standing,
    Submit,
    ToWorker,
)
from gpupool.protocol.timing import Timing
from gpupool.transport.link import Link, encode
from gpupool.transport.pieces import PAYLOAD_BYTES, TOKENS
from gpupool.worker.desk import Desk
from gpupool.worker.outflow import Outflow

_MOST_HELD = 16_384  # attempts, with those that have ended but are not yet read or acknowledged
_ENDED_KEPT = 4096


class Session:
    def __init__(self, link: Link[ToWorker], desk: Desk, timing: Timing) -> None:
        self.link = link
        self._desk = desk
        self._patience = timing.beats(timing.unread)
        self._held: dict[AttemptId, Outflow] = {}
        self._ended: dict[AttemptId, None] = {}  # oldest first. A `Release` can overtake its `Submit`
        self._released = asyncio.Event()

    def handle(self, frame: Submit | Credit | Release | Load) -> None:
        if isinstance(frame, Load):
            self._desk.load(frame.model, frame.lane)
            return
        attempt = frame.attempt
        held = self._held.get(attempt)
        if isinstance(frame, Submit):
            if held is None and attempt not in self._ended:
                self._admit(frame)
        elif not isinstance(frame, Credit):
            self._end(attempt)
        elif held:
            self._tell(attempt, "held")
            self._send(held.grant(frame.limit))
        else:
            self._tell(attempt, "ended" if attempt in self._ended else "unknown")

    def deliver(self, events: list[Event]) -> None:
        """Pass on one step's events, as far as each task's credit goes."""
        due = []
        for event in events:
            if held := self._held.get((event.task, event.attempt)):
                due += held.add(event)
        self._send(due)

    def beat(self) -> None:
        for attempt in [attempt for attempt, held in self._held.items() if held.abandoned]:
            self._end(attempt)
        due = []
        for attempt, held in self._held.items():
            if not self.link.is_sending(attempt):  # the wait starts when the link has done its part
                due += held.beat()
        self._send(due)

    async def emptied(self) -> None:
        """Wait until the server has acknowledged the end of every task."""
        while self._held:
            self._released.clear()
            await self._released.wait()

    def close(self) -> None:
        held, self._held = self._held, {}
        for attempt in held:
            self._desk.cancel(*attempt)
        self._released.set()

    def _admit(self, submit: Submit) -> None:
        try:
            if len(self._held) >= _MOST_HELD:
                raise TaskError("overloaded", "The machine has too many answers waiting. Try again.")
            self._desk.submit(submit.task, self.deliver, submit.epoch)
        except TaskError as refusal:  # not kept: if this is lost, the server asks again
            self.link.send(encode(Events([Event(*submit.attempt, 0, refusal.failure)])))
        else:
            self._held[submit.attempt] = Outflow(submit.attempt, self._patience)

    def _end(self, attempt: AttemptId) -> None:
        if self._held.pop(attempt, None):
            self._desk.cancel(*attempt)
            self._released.set()
        self._ended[attempt] = None
        if len(self._ended) > _ENDED_KEPT:
            del self._ended[next(iter(self._ended))]
        self._tell(attempt, "ended")

    def _tell(self, attempt: AttemptId, state: Literal["unknown", "held", "ended"]) -> None:
        self.link.send(encode(Standing(attempt, state)))

    def _send(self, events: list[Event]) -> None:
        """A step travels as one message. A large one is divided by task, so that it holds nobody up."""
        together, apart = [], []
        for event in events:
            attempt = event.task, event.attempt
            if isinstance(event.body, Failed):  # the engine is still at work on a task that has timed out
                self._desk.cancel(*attempt)
            if self.link.is_sending(attempt):  # it must not overtake the task's earlier events
                apart.append(event)
            else:
                together.append(event)
        if together:
            message = encode(Events(together))
            if len(message) <= PAYLOAD_BYTES:
                self.link.send(message, TOKENS)
            else:
                apart += together
        for event in apart:
            self.link.send(encode(Events([event])), lane=(event.task, event.attempt))
