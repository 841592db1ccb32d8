"""Dispatch: the `TaskService` that finds a worker for each task, and reaches it only through the bus."""

import asyncio
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from gpupool.api.service import Caller, ModelCard, TaskStream
from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import AttemptId, Release, Standing, ToWorker
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing
from gpupool.server.attempt import Attempt, AttemptLost
from gpupool.server.bus import POOL, Bus, BusMessage, Order, Presence, Report
from gpupool.server.choice import choose
from gpupool.server.credentials import Credentials
from gpupool.server.pool import Offer, Pool
from gpupool.server.stream import Stream

MAX_WAITING = 1024  # requests that wait for a model to load
_STOPPING = "The server is shutting down."


class Dispatcher:
    def __init__(self, bus: Bus, credentials: Credentials, timing: Timing) -> None:
        self._bus = bus
        self._credentials = credentials
        self._timing = timing
        self._patience = timing.beats(timing.silence)
        self._subject = f"dispatch.{uuid.uuid4().hex}"
        self.pool = Pool(self._patience)
        self._pool_changed = asyncio.Event()
        self._attempts: dict[AttemptId, Attempt] = {}  # each stays until its worker has forgotten it
        self._running: Counter[str] = Counter()  # attempts, by link
        self._waiting = 0
        self._young = True  # workers may not have had the time to announce themselves
        self.stopping = False

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Follow the bus while the block runs."""
        async with (
            self._bus.subscribe(POOL, self._hear_presence),
            self._bus.subscribe(self._subject, self._hear_report),
            asyncio.TaskGroup() as group,
        ):
            beating = group.create_task(self._beat())
            yield
            beating.cancel()

    def stop(self) -> None:
        """Refuse new tasks, and end every open stream with an error."""
        self.stopping = True
        self._wake_waiters()
        for attempt in self._attempts.values():
            attempt.fail(TaskError("unavailable", _STOPPING))

    @property
    def ready(self) -> bool:
        """Whether some model could answer now."""
        return not self.stopping and any(offer.ready for offer in self.pool.offers())

    async def authenticate(self, credential: str) -> Caller | None:
        return await self._credentials.caller(credential)

    async def models(self, caller: Caller) -> Sequence[ModelCard]:
        cards = {
            name.casefold(): ModelCard(name, int(offer.worker.since), offer.model.info.context)
            for offer in self.pool.offers()
            if offer.worker.online and offer.model.info and offer.model.state != "failed"
            for name in offer.model.names
        }
        return list(cards.values())

    @asynccontextmanager
    async def run(self, task: Task, caller: Caller) -> AsyncIterator[TaskStream]:
        with closing(await Stream.open(task, self._start, self._timing.load_wait)) as stream:
            yield stream

    async def _start(self, task: Task) -> Attempt:
        offer = await self.wait_for(task.model)
        link = offer.worker.link
        named = replace(task, model=offer.model.names[0])
        attempt = Attempt(named, offer.worker, partial(self._send, link), self._patience)
        self._attempts[attempt.id] = attempt
        self._running[link] += 1
        return attempt

    def _choose(self, model: str) -> Offer | None:
        if self.stopping:
            raise TaskError("unavailable", _STOPPING)
        offers = self.pool.offers()
        return None if self._young and not offers else choose(model, offers, self._running)

    async def wait_for(self, model: str) -> Offer:
        """A worker that has the model ready, waiting for a load if need be. Raises `TaskError`."""
        if offer := self._choose(model):
            return offer
        if self._waiting >= MAX_WAITING:
            raise TaskError("overloaded", f"{MAX_WAITING} requests already wait for a model to load.")
        self._waiting += 1
        try:
            async with asyncio.timeout(self._timing.load_wait):
                while (offer := self._choose(model)) is None:
                    await self._pool_changed.wait()
                return offer
        except TimeoutError:
            waited = f"{self._timing.load_wait:g} s"
            raise TaskError("unavailable", f"The model is still loading after {waited}. Try again.") from None
        finally:
            self._waiting -= 1

    def _send(self, link: str, frame: ToWorker) -> None:
        self._bus.publish(link, Order(self._subject, frame))

    def _hear_report(self, report: BusMessage) -> None:
        assert isinstance(report, Report)
        if isinstance(report.frame, Standing):
            if attempt := self._find(report.frame.attempt, report.link):
                attempt.hear(report.frame)
                if attempt.settled:
                    self._forget(attempt)
            return
        for event in report.frame.events:
            if attempt := self._find((event.task, event.attempt), report.link):
                attempt.receive(event)
            else:  # a stale attempt, whose worker missed the word to stop
                self._send(report.link, Release((event.task, event.attempt)))

    def _find(self, attempt_id: AttemptId, link: str) -> Attempt | None:
        attempt = self._attempts.get(attempt_id)
        return attempt if attempt and attempt.worker.link == link else None

    def _forget(self, attempt: Attempt) -> None:
        del self._attempts[attempt.id]
        link = attempt.worker.link
        self._running[link] -= 1
        if not self._running[link]:
            del self._running[link]

    def _hear_presence(self, presence: BusMessage) -> None:
        assert isinstance(presence, Presence)
        if self.pool.hear(presence):
            self._follow_pool()

    def _follow_pool(self) -> None:
        if lost := {link for link in self._running if not self.pool.reaches(link)}:
            for attempt in [attempt for attempt in self._attempts.values() if attempt.worker.link in lost]:
                attempt.fail(AttemptLost("its worker was lost"))
                self._forget(attempt)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._pool_changed.set()
        self._pool_changed.clear()

    async def _beat(self) -> NoReturn:
        age = 0
        while True:
            await asyncio.sleep(self._timing.beat)
            age += 1
            self._young = age < self._patience
            if self.pool.beat() or age == self._patience:
                self._follow_pool()
            for attempt in self._attempts.values():
                attempt.beat()
