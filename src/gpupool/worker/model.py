"""A model that a worker serves: its state, and its engine's process, which is restarted if it fails."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Literal, NamedTuple, NoReturn

from msgspec.structs import replace

from gpupool.errors import AccessError, ModelError
from gpupool.protocol.assignments import Download
from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.frames import Events, ModelStatus
from gpupool.protocol.lanes import Lane
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.rings import BlockRange, Ring, is_step
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing
from gpupool.worker.berth import Berth
from gpupool.worker.engine_process import EngineProcess, load_engine
from gpupool.worker.hops import Hops
from gpupool.worker.pipe import Load, Need, News, Passed, ServerFolder
from gpupool.worker.workload import Workload

log = logging.getLogger(__name__)

BATCHES_ADMITTED = 8  # in each lane, a model takes this many times the tasks that it can step together
_MAX_RESTART_BEATS = 60


class Surroundings(NamedTuple):
    """What all of a worker's models share."""

    timing: Timing
    hops: Hops
    seats: int | None  # the owner's limit on tasks at once
    on_events: Callable[[list[Event]], None]
    on_change: Callable[["Model"], None]


class Model:
    def __init__(self, kind: ModelType, keys: Mapping[str, Any], around: Surroundings) -> None:
        layers = BlockRange(*map(int, keys["layers"].split(":"))) if keys.get("layers") else None
        self.kind = kind
        self.keys = keys
        self.status = ModelStatus(keys["model_id"], keys.get("alias"), "idle", type=kind, layers=layers)
        self.on_demand = False  # it is loaded only for a request, or while it is `kept`
        self.source: ServerFolder | None = None
        self.draft_source: ServerFolder | None = None
        self.need: Need | None = None  # known once it has been fetched
        self.work = Workload(lambda command: None, around.on_events, around.timing)  # each run has its own
        self.loaded_at = self.used_at = self.used_live_at = -math.inf  # by the monotonic clock
        self.announced = False  # a caller of `loaded` has had its answer, so later failures need logging
        self.ring: Ring | None = None  # the latest that it was given
        self._around = around
        self._process: EngineProcess | None = None
        self._berth: Berth | None = None
        self._passed_at = -math.inf
        self._changed = asyncio.Event()

    @property
    def name(self) -> str:
        return self.status.names[0]

    @property
    def title(self) -> str:
        """For the log."""
        layers = self.status.layers
        return f"{self.name} (layers {layers.start}:{layers.end})" if layers else self.name

    @property
    def downloads(self) -> list[str]:
        """The ids of the models whose files it needs."""
        return list(filter(None, (self.status.model, self.keys.get("draft_model_id"))))

    @property
    def kept(self) -> bool:
        """Whether it stays loaded, used or not. No request could ask for a pinned part back."""
        assigned = self.status.assigned
        return assigned.loaded if assigned else self.status.layers is not None

    @property
    def worked_at(self) -> float:
        """When its engine last did anything. A stage works without having tasks."""
        return max(self.used_at, self.loaded_at, self._passed_at)

    async def loaded(self) -> EngineInfo | None:
        """Wait for the load in hand. None if there is none, or it is called off. Raises `ModelError`."""
        self.announced = False
        while self.status.state == "loading":
            self._changed.clear()
            await self._changed.wait()
        self.announced = True
        if self.status.state == "failed":
            raise ModelError(self.status.problem)
        return self.status.info if self.status.state == "ready" else None

    async def serve(self, keys: Mapping[str, Any], program: Sequence[str], turn: asyncio.Lock) -> NoReturn:
        """Keep the model loaded until cancelled. Raises `ModelError` only if it never was.

        Loads take `turn`, since each sizes itself by the memory that is free.
        """
        restart_beats = 0  # grows while each run fails before it has done any work
        while True:
            try:
                await self._run_once(keys, program, turn)
                if self.work.finished_any or self._passed_at > self.loaded_at + self._around.timing.load_wait:
                    restart_beats = 0
            except ModelError as error:
                if self.status.info is None:
                    raise
                log.error("%s", error)
                self.fail(error)
            await asyncio.sleep(restart_beats * self._around.timing.beat)
            restart_beats = min(2 * restart_beats or 1, _MAX_RESTART_BEATS)

    def set_ring(self, ring: Ring | None) -> None:
        """Only the run that is ready now joins it: a later one would lack the pages that its steps name."""
        before, self.ring = self.ring, ring
        if self._berth is None or (before and before.secret) == (ring and ring.secret):
            return
        if ring and self.status.layers:
            self._berth.join(ring, self.status.layers)
        else:
            self._berth.leave()

    def check_room(self, lane: Lane, epoch: int | None) -> None:
        """Raises `TaskError` if it cannot take a task now. `epoch` is of the ring that the sender expects."""
        if self._process is None or self.status.state != "ready":
            raise TaskError("declined", f"{self.name} is not loaded now. Try again.")
        report = self.status.ring
        if self.status.layers and not (report and report.state == "closed" and epoch in (None, report.epoch)):
            raise TaskError("declined", f"{self.name} waits for the machines that hold its other layers.")
        if self._process.backed_up:
            raise TaskError("overloaded", f"{self.name} has too much input waiting. Try again.")
        if self.work.lanes[lane] >= (room := BATCHES_ADMITTED * self._process.info.max_batch):
            raise TaskError("overloaded", f"{self.name} already has {room} requests in hand. Try again.")

    def submit(self, task: Task) -> None:
        self.work.add(task)
        self.note_use()

    def note_use(self) -> None:
        if self.work.lanes.total():
            self.used_at = time.monotonic()
        if self.work.lanes["live"]:
            self.used_live_at = self.used_at

    def hand_over(self, reason: str) -> None:
        """End its tasks, for another engine to go on with. Its own is about to be stopped."""
        self._leave_ring()
        self.work.close(Failed("interrupted", reason))

    def beat(self) -> None:
        self.note_use()
        if self._process and self.work.beat():
            log.error("The engine of %s has stopped making progress", self.title)
            self._process.kill()
            self._lose_engine()  # not when it is gone: a process can take long to die in a hung driver

    def report(self, state: Literal["idle", "loading", "ready"]) -> None:
        self.update(state=state, problem=None, denied=False)

    def fail(self, error: ModelError) -> None:
        self.update(state="failed", problem=str(error), denied=isinstance(error, AccessError), download=None)

    def show_download(self, download: Download | None) -> None:
        self.update(download=download)

    def update(self, **fields: Any) -> None:
        if (status := replace(self.status, **fields)) != self.status:
            self.status = status
            self._changed.set()
            self._around.on_change(self)

    async def _run_once(self, keys: Mapping[str, Any], program: Sequence[str], turn: asyncio.Lock) -> None:
        around, errand = self._around, Load(dict(keys), self.kind)
        async with AsyncExitStack() as stack:
            async with turn:
                process = await stack.enter_async_context(load_engine(program, errand, self._follow_load))
            self._process, self.loaded_at = process, time.monotonic()
            self.work = Workload(process.send, around.on_events, around.timing)
            part = process.info.part and replace(process.info.part, seats=around.seats)
            self._berth = Berth(process, around.hops, lambda each: self.update(ring=each)) if part else None
            self.status = replace(
                self.status,
                info=replace(process.info, model=self.status.model, part=part),
                layers=part and part.layers,  # a range may turn out to be the whole model
                type="vision" if process.info.sees else self.kind,
                run=self.status.run + 1,
                download=None,
            )
            try:
                self.report("ready")
                await process.relay(self._hear)
                self._lose_engine()
            finally:
                self._process = None
                self._leave_ring()
            log.error("The engine of %s stopped (%s). Restarting it", self.title, await process.end())

    def _follow_load(self, download: Download) -> None:
        self.show_download(download if download.done_bytes < download.total_bytes else None)

    def _hear(self, news: News) -> None:
        if isinstance(news, Events):
            self.work.hear(news.events)
        elif self._berth:
            if isinstance(news, Passed) and is_step(news.data):
                self._passed_at = time.monotonic()
            self._berth.hear(news)

    def _lose_engine(self) -> None:
        self.report("loading")  # first, so that the tasks are not sent straight back
        self._leave_ring()
        self.work.crashed()

    def _leave_ring(self) -> None:
        if berth := self._berth:
            self._berth = None
            berth.leave()
