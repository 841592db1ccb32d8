"""Where every task enters a worker, from the server or directly: the owner's rules are applied here."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from gpupool.config.load_control import LoadControlConfig
from gpupool.errors import ModelError
from gpupool.host.logs import trace
from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.lanes import Lane
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing
from gpupool.worker.model import Model
from gpupool.worker.quota import Quota
from gpupool.worker.shelf import Shelf

Sink = Callable[[list[Event]], None]

_DISPLACED = Failed("interrupted", "The request gave its place to a more urgent one.")
_REPLACED = Failed("interrupted", "Another attempt at the request took its place.")


class _Seat(NamedTuple):
    task: Task
    model: Model
    sink: Sink


class Desk:
    def __init__(
        self, shelf: Shelf, rules: LoadControlConfig, timing: Timing, why_not: Callable[[], str | None]
    ) -> None:
        """`why_not` says why the machine does not lend at this very moment."""
        self.quota = Quota(rules)
        self.finished = 0  # tasks, since the worker started
        self._shelf = shelf
        self._limit = rules.max_concurrent_jobs
        self._timing = timing
        self._why_not = why_not
        self._seats: dict[str, _Seat] = {}

    @property
    def running(self) -> Collection[str]:
        """The ids of the tasks in hand, the oldest first."""
        return self._seats.keys()

    @property
    def accepting(self) -> bool:
        """Whether the owner's rules leave room for a live task now."""
        taken = sum(seat.task.lane != "batch" for seat in self._seats.values())
        full = self._limit is not None and taken >= self._limit
        return not (self._why_not() or self.quota.rest(time.monotonic()) or full)

    def submit(self, task: Task, sink: Sink, epoch: int | None = None) -> None:
        """Raises `TaskError`. `sink` gets one step's events, for all the tasks that share it, in one call."""
        self._check_lending()
        if (model := self._find(task.model)) is None:
            raise TaskError("declined", "The machine does not serve that model.")
        self._shelf.want(model, task.lane)
        model.check_room(task.lane, epoch)
        displaced = self._seats.get(task.id) or self._seat_to_take(task.lane)
        if refusal := self.quota.take(time.monotonic()):
            raise TaskError(refusal.code, refusal.message, retry_after=refusal.retry_after)
        if displaced:
            failure = _REPLACED if displaced.task.id == task.id else _DISPLACED
            displaced.model.work.interrupt(displaced.task.id, failure)
        self._seats[task.id] = _Seat(task, model, sink)
        _trace("worker.started", task)
        model.submit(task)

    def cancel(self, task_id: str, attempt: int) -> None:
        """Stop a task, with no further event. One that has ended is ignored."""
        seat = self._seats.get(task_id)
        if seat and seat.task.attempt == attempt:
            del self._seats[task_id]
            _trace("worker.ended", seat.task, outcome="cancelled")
            self.quota.ended(time.monotonic())
            seat.model.work.cancel(task_id)

    def load(self, name: str, lane: Lane) -> None:
        if model := self._find(name):
            self._shelf.want(model, lane)

    async def wait_for(self, name: str) -> str:
        """The name for a direct call's task to use, once the model is ready. Raises `TaskError`."""
        if (model := self._find(name)) is None:
            served = ", ".join(each.name for each in self._shelf.servers) or "none"
            message = f"This worker has no model called {name!r:.200}. It has: {served}."
            raise TaskError("model_not_found", message, "model")
        try:
            async with asyncio.timeout(self._timing.load_wait):
                while True:
                    self._check_lending()
                    self._shelf.want(model, "live")
                    if await model.loaded():
                        break
                    if model.status.layers or model not in self._shelf.models:
                        raise TaskError("unavailable", f"{model.name} is not loaded here. Ask the server.")
                    # One that is kept loaded has no load in hand until its last engine has made way.
                    await asyncio.sleep(self._timing.beat / 10)
        except ModelError as error:
            raise TaskError("unavailable", f"{model.name} could not be loaded: {error}") from None
        except TimeoutError:
            raise TaskError("unavailable", f"{model.name} is still loading. Try again.") from None
        if model.ring and any(member.guest for member in model.ring.members[1:]):
            raise TaskError("unavailable", f"A guest holds some of {model.name}'s layers. Ask the server.")
        return model.name

    def route(self, name: str) -> tuple[str, ...]:
        """The names of the workers in a model's ring, if it has one."""
        model = self._find(name)
        return tuple(member.name for member in model.ring.members) if model and model.ring else ()

    def deliver(self, events: list[Event]) -> None:
        by_sink: dict[Sink, list[Event]] = defaultdict(list)
        for event in events:
            seat = self._seats.get(event.task)
            if seat is None or seat.task.attempt != event.attempt:
                continue
            by_sink[seat.sink].append(event)
            if event.final:
                del self._seats[event.task]
                failure = event.body if isinstance(event.body, Failed) else None
                self.finished += not failure
                _trace("worker.ended", seat.task, outcome=failure.code if failure else "completed")
                if event.body is not _DISPLACED:
                    self.quota.ended(time.monotonic())
        for sink, batch in by_sink.items():
            sink(batch)

    def _find(self, name: str) -> Model | None:
        models = self._shelf.servers
        by_name = {each.casefold(): model for model in models for each in model.status.names}
        by_name |= {model.name.casefold(): model for model in models}
        return by_name.get(name.casefold())

    def _check_lending(self) -> None:
        if reason := self._why_not():
            raise TaskError("declined", f"The machine is not lending: {reason}.")

    def _seat_to_take(self, lane: Lane) -> _Seat | None:
        """None if one is free. Otherwise the newest batch line gives up its own, to any other lane."""
        if self._limit is None or len(self._seats) < self._limit:
            return None
        lines = (seat for seat in reversed(self._seats.values()) if seat.task.lane == "batch")
        if lane != "batch" and (seat := next(lines, None)):
            return seat
        message = f"The machine runs only {self._limit} at once (load_control.max_concurrent_jobs)."
        raise TaskError("overloaded", message)


def _trace(event: str, task: Task, **fields: object) -> None:
    trace(event, task.request_id, task_id=task.id, attempt=task.attempt, model=task.model, **fields)
