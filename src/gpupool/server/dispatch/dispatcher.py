"""The dispatcher: it follows the pool on the bus, and runs each task to its end."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

from msgspec.structs import replace

from gpupool.api.service import Caller, ModelCard
from gpupool.host.logs import request_id
from gpupool.protocol.events import Failed, TaskError
from gpupool.protocol.task_types import needed_type
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing
from gpupool.server.bus import CATALOGUE, CENSUS, POOL, Bus, BusMessage, Catalogue, Presence
from gpupool.server.dispatch import choice, names
from gpupool.server.dispatch.census import Census
from gpupool.server.dispatch.demand import Demand, Needs
from gpupool.server.dispatch.pool import Pool
from gpupool.server.dispatch.prospect import Prospect, busy
from gpupool.server.dispatch.regions import round_trip
from gpupool.server.dispatch.seating import Seating
from gpupool.server.dispatch.stream import Stream
from gpupool.server.dispatch.tally import Course, Tally
from gpupool.server.terms import LIVE, Outlook, Terms

_STOPPING = Failed("unavailable", "The server is shutting down.")


class Dispatcher:
    def __init__(self, bus: Bus, timing: Timing) -> None:
        self.pool = Pool(timing.beats(timing.silence))
        self.seating = Seating(self.pool, bus, timing)
        self.census = Census(self.pool, self.seating, bus, timing.beats(timing.silence))
        self.timing = timing
        self.tally = Tally()
        self.stopping = False
        self._bus = bus
        self._streams = 0
        self._idle = asyncio.Event()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Follow the bus while the block runs."""
        switchboard = self.seating.switchboard
        async with (
            self._bus.subscribe(POOL, self._hear),
            self._bus.subscribe(CATALOGUE, self._learn),
            self._bus.subscribe(CENSUS, self.census.hear),
            self._bus.subscribe(switchboard.subject, switchboard.hear),
            asyncio.TaskGroup() as group,
        ):
            beating = group.create_task(self._keep_beating())
            yield
            beating.cancel()

    async def drain(self, seconds: float) -> None:
        """Refuse new tasks, give the others that long to finish, and stop."""
        self.stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._streams:
                    await self._idle.wait()
        self.stop()

    def stop(self) -> None:
        """Refuse new tasks, and end every open stream with an error."""
        self.stopping = True
        self.seating.close(_STOPPING)

    @asynccontextmanager
    async def run(self, task: Task, caller: Caller, terms: Terms = LIVE) -> AsyncIterator[Stream]:
        """Entering waits for `Accepted`, or raises `TaskError`. Leaving early cancels the task.

        A task whose model is "" goes to the only one that serves its type.
        """
        if self.stopping:
            raise TaskError(_STOPPING.code, _STOPPING.message)
        if not task.model:
            needs = Needs.of("", caller, terms, needed_type(task))
            task = replace(task, model=names.only_model(self.pool, needs))
        task = replace(task, lane=terms.lane, request_id=request_id.get())
        stream = Stream(task, Demand.of(task, caller, terms), self.seating, Course(self.tally, task))
        failure = None
        self._streams += 1
        self._idle.clear()
        try:
            await stream.open()
            yield stream
        except TaskError as error:
            failure = error.failure
            raise
        finally:
            stream.close(failure)
            self._streams -= 1
            if not self._streams:
                self._idle.set()

    @property
    def ready(self) -> bool:
        """Whether some model could answer now."""
        return not self.stopping and any(
            offer.ready and offer.machine.lending for offer in self.pool.sorts.samples()
        )

    async def models(self, caller: Caller) -> Sequence[ModelCard]:
        """Those that could serve the caller now or after a load, each with the most context on offer."""
        return names.cards(self.pool, Needs.of("", caller, LIVE))

    def outlook(self, model: str, caller: Caller, terms: Terms) -> Outlook:
        """Raises `TaskError` for a model that the pool does not have."""
        needs = Needs.of(model, caller, terms)
        needs = needs._replace(type=names.type_of(self.pool, needs))
        offers = [offer for offer in self.pool.sorts.samples() if choice.eligible(needs, offer)]
        serving = next((offer for offer in offers if offer.ready and not offer.machine.rest), None)
        expected = Prospect(busy(serving.model.names[0]), True) if serving else self.seating.prospect(needs)
        if expected.failure.code == "model_not_found":
            raise TaskError("model_not_found", expected.failure.message, "model")
        if self.stopping or not expected.hopeful:
            return Outlook(0, (_STOPPING if self.stopping else expected.failure).message)
        # A model that nobody offers yet is loaded only once a task waits for it.
        offered = any(offer.ready or not offer.is_head for offer in offers)
        seats = self.pool.sorts.room(needs) if offered else 1
        waiting = self.seating.queue.needs
        rivals = [each for each in waiting if each.model == needs.model]
        kin = sum(waiting[each] for each in rivals if each._replace(type=needs.type) == needs)
        free = max(seats - kin, 0)
        # Freed seats go to the queue, so while live requests wait, a job gets one only by waiting too.
        if not kin and any(rival.lane == "live" for rival in rivals):
            free = max(free, 1)
        return Outlook(free, None if free else expected.failure.message, hopeful=True)

    def changed(self) -> Coroutine[Any, Any, object]:
        """Waits for the pool or its room to change, counting from this call rather than from the await."""
        return self.seating.changed.wait()

    async def wait_for(self, model: str) -> None:
        """Until some worker has the model loaded."""
        while not any(offer.ready for offer in self.pool.serving(model.casefold())):
            await self.changed()

    def is_alive(self, boot: str) -> bool:
        """While the other replicas cannot be heard, no worker is known to be lost."""
        return not self._bus.connected or any(
            worker.online and worker.status.boot == boot for worker in self.pool.workers
        )

    def eligible(self, caller: Caller) -> list[Presence]:
        """The workers that lend now and may serve the caller: the nearest first, and then the least busy."""
        region = caller.region.casefold() if caller.region else None
        machines = [
            machine
            for machine in self.pool.machines.values()
            if machine.lending and (caller.allow_guests or not machine.worker.guest)
        ]
        machines.sort(key=lambda machine: (round_trip(region, machine.region), machine.all_tasks.total()))
        return [machine.worker for machine in machines]

    def beat(self) -> None:
        """Advance every deadline by one beat."""
        for news in self.pool.beat():
            self._hear(news, silent=True)
        for machine in self.pool.machines.values():
            if machine.age(self.timing.beat):
                self.seating.reconsider(machine)
        self.seating.switchboard.beat()
        self.seating.beat()
        self.census.beat()

    def _hear(self, news: BusMessage, silent: bool = False) -> None:
        assert isinstance(news, Presence)
        known = self.pool.machines.get(news.worker)
        before = known.worker if known else news
        if machine := self.pool.hear(news):
            if before.link != news.link or not news.online:
                alive = news.online and news.status.boot == before.status.boot
                self.seating.switchboard.lose(before.link, silent, alive)
            self.seating.follow(machine)

    def _learn(self, catalogue: BusMessage) -> None:
        assert isinstance(catalogue, Catalogue)
        if catalogue != self.pool.catalogue:
            self.seating.follow_rings(self.pool.learn(catalogue))

    async def _keep_beating(self) -> NoReturn:
        while True:
            await asyncio.sleep(self.timing.beat)
            self.beat()
