"""The reconciler's I/O: it follows the bus and the database, decides, and publishes what it has decided."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import ToWorker
from gpupool.protocol.pool_models import ModelView, PlanView
from gpupool.protocol.timing import Timing
from gpupool.server.bus import (
    CATALOGUE,
    POOL,
    RECONCILER,
    Bus,
    BusMessage,
    Catalogue,
    Edited,
    InUse,
    Order,
    Presence,
)
from gpupool.server.dispatch.pool import Pool
from gpupool.server.models.decision import Decision, decide, preview
from gpupool.server.models.entry import PoolModel
from gpupool.server.models.registry import Registry
from gpupool.server.models.state import Memory, Snapshot, Use
from gpupool.server.models.turns import recalled

log = logging.getLogger(__name__)

_READ_SECONDS = 5.0  # between readings of the models, in case the bus dropped an `Edited`


class Reconciler:
    """Only one decides in a pool at a time. Another takes over from the workers' reports alone."""

    def __init__(
        self, registry: Registry, bus: Bus, timing: Timing, tenure: Callable[[], int | None] = lambda: 0
    ) -> None:
        """`tenure` is as `Election.tenure`."""
        self._tenure = tenure
        self._latest_tenure: int | None = None
        self._registry = registry
        self._bus = bus
        self._timing = timing
        self._pool = Pool(timing.beats(timing.silence))
        self._models: tuple[PoolModel, ...] = ()
        self._uses: dict[str, Use] = {}
        self._memory = Memory()
        self._catalogue = Catalogue(())
        self._entropy = secrets.token_bytes(32)
        self._started_at = time.time()
        self._stirred = asyncio.Event()
        self._edited = asyncio.Event()
        self._repeat = False  # a beat has passed, so all that is unacknowledged goes out again
        self._stuck = False  # the last decision failed. Each beat tries again

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._models = await self._registry.models()
        async with (
            self._bus.subscribe(POOL, self._hear),
            self._bus.subscribe(RECONCILER, self._hear),
            self._bus.subscribe(CATALOGUE, self._hear),
            asyncio.TaskGroup() as group,
        ):
            await self._decide()
            chores = (self._keep_deciding(), self._keep_beating(), self._keep_reading())
            tasks = [group.create_task(chore) for chore in chores]
            yield
            for task in tasks:
                task.cancel()

    async def preview(self, model: PoolModel) -> PlanView:
        return await asyncio.to_thread(preview, model, self._snapshot(), self._memory, time.time())

    def _hear(self, message: BusMessage) -> None:
        match message:
            case Presence():
                if self._pool.hear(message):
                    self._stirred.set()
            case InUse():
                now = time.time()
                for model, live in message.models.items():
                    earlier = self._uses.get(name := model.casefold(), Use())
                    self._uses[name] = Use(now, now if live else earlier.live_at)
                    if now - earlier.at > 2 * self._timing.beat:
                        self._stirred.set()
            case Edited():
                self._edited.set()
            case Catalogue() if self._latest_tenure is None:
                self._catalogue = message

    def _snapshot(self) -> Snapshot:
        workers = {each.worker: each for each in self._pool.workers if each.online}
        return Snapshot(
            self._models, workers, dict(self._uses), self._timing, self._started_at, self._entropy
        )

    async def _keep_beating(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._timing.beat)
            for news in self._pool.beat():
                self._pool.hear(news)
            self._repeat = True
            self._stirred.set()

    async def _keep_reading(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._edited.wait(), _READ_SECONDS)
            self._edited.clear()
            for model in self._recalled():  # else it would stay out after its next pause, though kept loaded
                with suppress(TaskError):
                    await self._registry.end_unload(model)
            with suppress(TaskError):  # placement goes on with the models that it knows
                self._models = await self._registry.models()
                self._stirred.set()

    async def _keep_deciding(self) -> NoReturn:
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            began = time.perf_counter()
            await self._decide()
            # A stream of reports cannot take more than half of the server's time.
            await asyncio.sleep(min(time.perf_counter() - began, self._timing.beat / 10))

    async def _decide(self) -> None:
        if (tenure := self._tenure()) != self._latest_tenure:
            self._begin_afresh(tenure)
        if tenure is None:
            return
        snapshot, repeat, self._repeat = self._snapshot(), self._repeat, False
        try:
            decision = await asyncio.to_thread(decide, snapshot, self._memory, time.time())
        except Exception:  # the server goes on, so that answers do, and the admin can remove the cause
            if not self._stuck:
                log.exception("The pool's models stay as they are, since placing them fails")
            self._stuck = True
            if repeat and self._tenure() == tenure:
                self._bus.publish(CATALOGUE, self._catalogue)
            return
        self._stuck = False
        if self._tenure() != tenure:
            return
        self._log(decision)
        if repeat or decision.catalogue != self._catalogue:  # first, so that a ring is known before it closes
            self._bus.publish(CATALOGUE, decision.catalogue)
        for worker in snapshot.workers.values():
            assign, earlier = decision.memory.sent[worker.link], self._memory.sent.get(worker.link)
            if earlier is None or earlier.id != assign.id or (repeat and worker.status.assign != assign.id):
                self._send(worker.link, assign)
        if repeat or decision.catalogue != self._catalogue:
            for link, frame in decision.nudges:
                self._send(link, frame)
        woken = decision.memory.awake.keys() - self._memory.awake.keys()
        self._memory, self._catalogue = decision.memory, decision.catalogue
        if woken and self._recalled():
            self._edited.set()

    def _recalled(self) -> list[PoolModel]:
        return [model for model in self._models if recalled(model, self._memory.awake.get(model.name))]

    def _begin_afresh(self, tenure: int | None) -> None:
        """As after a restart, but that its rings are numbered above those of the reconciler before it."""
        epochs = [ring.epoch for model in self._catalogue.models for ring in model.rings]
        self._memory = Memory(epoch=max([self._memory.epoch, *epochs]))
        self._latest_tenure, self._started_at = tenure, time.time()

    def _send(self, link: str, frame: ToWorker) -> None:
        self._bus.publish(link, Order(RECONCILER, frame))

    def _log(self, decision: Decision) -> None:
        for (worker, name), bar in decision.memory.bars.items():
            if self._memory.bars.get((worker, name)) != bar:
                log.warning("Keeping %r off worker %s for a while, since %r", name, worker, bar.reason)
        known = {each for model in self._catalogue.models for each in _closed_rings(model)}
        for model in decision.catalogue.models:
            for epoch, route in _closed_rings(model) - known:
                log.info("%r runs on %r (epoch %d)", model.model, route, epoch)


def _closed_rings(model: ModelView) -> set[tuple[int, str]]:
    return {
        (
            ring.epoch,
            ", ".join(f"{each.worker} {each.layers.start}:{each.layers.end}" for each in ring.members),
        )
        for ring in model.rings
        if ring.closed
    }
