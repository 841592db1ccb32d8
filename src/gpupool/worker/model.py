"""A model that a worker serves: its state, and its engine's process, which is restarted if it fails."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Literal, NoReturn

from msgspec.structs import replace

from gpupool.errors import ModelError
from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.lanes import Lane
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing
from gpupool.worker.engine_process import EngineProcess, load_engine
from gpupool.worker.workload import Workload

log = logging.getLogger(__name__)

BATCHES_ADMITTED = 8  # in each lane, a model takes this many times the tasks that it can step together
_MAX_RESTART_BEATS = 60


class Model:
    def __init__(
        self,
        kind: ModelType,
        keys: Mapping[str, Any],
        timing: Timing,
        on_events: Callable[[list[Event]], None],
        on_change: Callable[["Model"], None],
    ) -> None:
        self.keys = keys
        self.status = ModelStatus(keys["model_id"], keys.get("alias"), "idle", type=kind)
        self.name = self.status.names[0]
        self.work = Workload(lambda command: None, on_events, timing)  # each run has its own
        self.loaded_at = self.used_at = self.used_live_at = -math.inf  # by the monotonic clock
        self.announced = False  # a caller of `loaded` has had its answer, so later failures need logging
        self._timing = timing
        self._on_events = on_events
        self._on_change = on_change
        self._process: EngineProcess | None = None
        self._changed = asyncio.Event()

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
        restart_beats = 0  # grows while each run fails before a task has finished
        while True:
            try:
                await self._run_once(keys, program, turn)
                restart_beats = 0 if self.work.finished_any else restart_beats
            except ModelError as error:
                if self.status.info is None:
                    raise
                log.error("%s", error)
                self.report("failed", str(error))
            await asyncio.sleep(restart_beats * self._timing.beat)
            restart_beats = min(2 * restart_beats or 1, _MAX_RESTART_BEATS)

    def check_room(self, lane: Lane) -> None:
        """Raises `TaskError` if it cannot take a task now."""
        if self._process is None or self.status.state != "ready":
            raise TaskError("declined", f"{self.name} is not loaded now. Try again.")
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
        self.work.close(Failed("interrupted", reason))

    def beat(self) -> None:
        self.note_use()
        if self._process and self.work.beat():
            log.error("The engine of %s has stopped making progress", self.name)
            self._process.kill()
            self._lose_engine()  # not when it is gone: a process can take long to die in a hung driver

    def report(
        self, state: Literal["idle", "loading", "ready", "failed"], problem: str | None = None
    ) -> None:
        if (state, problem) != (self.status.state, self.status.problem):
            self.status = replace(self.status, state=state, problem=problem)
            self._changed.set()
            self._on_change(self)

    async def _run_once(self, keys: Mapping[str, Any], program: Sequence[str], turn: asyncio.Lock) -> None:
        async with AsyncExitStack() as stack:
            async with turn:
                process = await stack.enter_async_context(load_engine(program, self.status.type, keys))
            self._process, self.loaded_at = process, time.monotonic()
            self.work = Workload(process.send, self._on_events, self._timing)
            self.status = replace(self.status, info=process.info)
            try:
                self.report("ready")
                await process.relay(self.work.hear)
            finally:
                self._process = None
            self._lose_engine()
            log.error("The engine of %s stopped (%s). Restarting it", self.name, await process.end())

    def _lose_engine(self) -> None:
        self.report("loading")  # first, so that the tasks are not sent straight back
        self.work.crashed()
