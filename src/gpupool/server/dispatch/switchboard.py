"""The attempts in flight: each gets its worker's reports, holds a seat, and leaves a mark on its record."""

import uuid
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import AttemptId, Release, Standing, ToWorker
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing
from gpupool.server.bus import Bus, BusMessage, Order, Report
from gpupool.server.dispatch.attempt import Attempt, AttemptLost
from gpupool.server.dispatch.machine import Machine, Offer

_MAX_DECLINES = 8  # in a row, after which a worker rests for a beat
_MAX_FAILURES = 3.0  # a worker that returns from one bad moment is not shunned for long


class Switchboard:
    def __init__(self, bus: Bus, timing: Timing, on_change: Callable[[Machine], None]) -> None:
        """`on_change` hears of each machine where an attempt has made room."""
        self.subject = f"dispatch.{uuid.uuid4().hex}"
        self._bus = bus
        self._timing = timing
        self._on_change = on_change
        # By link, oldest first. Each stays until it is settled.
        self._attempts: dict[str, dict[AttemptId, Attempt]] = defaultdict(dict)

    def attempts(self) -> list[Attempt]:
        return [attempt for each in self._attempts.values() for attempt in each.values()]

    def send(self, link: str, frame: ToWorker) -> None:
        self._bus.publish(link, Order(self.subject, frame))

    def start(self, task: Task, offer: Offer) -> Attempt:
        link, patience = offer.worker.link, self._timing.beats(self._timing.silence)
        task = replace(task, model=offer.model.names[0])
        while (task.id, task.attempt) in self._attempts[link]:
            task = replace(task, attempt=task.attempt + 1)
        attempt = Attempt(task, offer, partial(self.send, link), self._made_room, patience)
        self._attempts[link][attempt.id] = attempt
        return attempt

    def beat(self) -> None:
        for attempts in self._attempts.values():
            for attempt in list(attempts.values()):
                attempt.beat()
                if attempt.settled:
                    del attempts[attempt.id]

    def preempt(self, offer: Offer) -> None:
        """End the batch line that has the engine to itself, or else the worker's youngest: it loses least."""
        attempts = reversed(self._attempts[offer.worker.link].values())
        lines = (each for each in attempts if each.task.lane == "batch" and not each.released)
        line = max(lines, key=lambda each: each.task.alone and each.offer is offer)
        line.fail(AttemptLost("it made way for a live request"))

    def lose(self, link: str, silent: bool, alive: bool) -> None:
        """A task that came after the silence began did not cause it. A lost replica silences many at once.

        Nor has any task ended a worker that is `alive` on a new link.
        """
        for attempt in self._attempts.pop(link, {}).values():
            innocent = alive or (silent and attempt.is_fresh)
            attempt.fail(AttemptLost("its worker was lost", None if innocent else "vanished"))

    def hear(self, report: BusMessage) -> None:
        assert isinstance(report, Report)
        attempts = self._attempts.get(report.link, {})
        if isinstance(report.frame, Standing):
            if attempt := attempts.get(report.frame.attempt):
                attempt.hear(report.frame)
                if attempt.settled:
                    del attempts[attempt.id]
            return
        for event in report.frame.events:
            if attempt := attempts.get((event.task, event.attempt)):
                attempt.receive(event)
            else:
                self.send(report.link, Release((event.task, event.attempt)))

    def _made_room(self, attempt: Attempt) -> None:
        offer = attempt.offer
        if attempt.released:
            offer.speed = offer.speed.blend(attempt.speed)
        if attempt.received:
            offer.machine.declines = 0
        if attempt.error:
            self._judge(offer.machine, attempt.error, 1 / (offer.machine.tasks.total() + 1))
        self._on_change(offer.machine)

    def _judge(self, machine: Machine, error: TaskError, share: float) -> None:
        """A fault that ends many tasks at once counts for little more than one that ends a single task."""
        failure, rest = error.failure, 0.0
        if failure.code in ("engine_crashed", "engine_error") or (
            isinstance(error, AttemptLost) and error.blame
        ):
            machine.failures = min(machine.failures + share, _MAX_FAILURES)
        elif failure.code == "overloaded":
            rest = self._timing.beat
        elif failure.code == "declined":
            machine.declines += 1
            rest = failure.retry_after or (self._timing.beat if machine.declines >= _MAX_DECLINES else 0.0)
        if rest > machine.rest:
            machine.rest, machine.rest_reason = rest, failure.message
