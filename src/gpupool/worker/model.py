"""A model that a worker serves: its engine's process is kept running, and watched for progress."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

from msgspec.structs import replace

from gpupool.errors import ModelError
from gpupool.protocol.events import Accepted, Event, Failed, Output, TaskError
from gpupool.protocol.frames import ModelStatus, Submit
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing
from gpupool.worker.engine_process import EngineProcess, load_engine
from gpupool.worker.pipe import Cancel
from gpupool.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

_MAX_RESTART_BEATS = 60
_CRASHED = Failed("engine_error", "The engine stopped in the middle of the request. It is being restarted.")


class _Running:
    """A task inside the engine."""

    def __init__(self, task: Task) -> None:
        self.attempt = task.attempt
        self.events = 0
        self.tokens = 0  # about how many the engine would have to prefill, were it preempted now


class Model:
    def __init__(
        self,
        keys: Mapping[str, Any],
        program: Sequence[str],
        timing: Timing,
        on_events: Callable[[list[Event]], None],
        on_change: Callable[[], None],
    ) -> None:
        self.status = ModelStatus(keys["model_id"], keys.get("alias"), "loading")
        self.name = self.status.names[0]
        self._keys = keys
        self._program = program
        self._timing = timing
        self._on_events = on_events
        self._on_change = on_change
        self._process: EngineProcess | None = None
        self._running: dict[str, _Running] = {}
        self._watchdog = Watchdog(timing)
        self._restart_beats = 0  # grows while each run fails before a task has finished
        self._first_load = asyncio.Event()

    async def loaded(self) -> EngineInfo:
        """Wait for the first load. Raises `ModelError`."""
        await self._first_load.wait()
        if self.status.info is None:
            raise ModelError(self.status.problem)
        return self.status.info

    async def run(self, turn: asyncio.Lock) -> None:
        """Keep the model loaded. It gives up only if it never was.

        Loads take `turn`, since each sizes itself by the memory that is free.
        """
        while True:
            try:
                await self._run_once(turn)
            except ModelError as error:
                self._report(replace(self.status, state="failed", problem=str(error)))
                if self.status.info is None:
                    return
                log.error("%s", error)
            await asyncio.sleep(self._restart_beats * self._timing.beat)
            self._restart_beats = min(2 * self._restart_beats or 1, _MAX_RESTART_BEATS)

    def submit(self, task: Task) -> None:
        """Raises `TaskError`."""
        if self._process is None:
            raise TaskError("unavailable", f"{self.name} is not loaded now. Try again.")
        if self._process.backed_up:
            raise TaskError("overloaded", f"{self.name} has too much input waiting. Try again.")
        if earlier := self._running.get(task.id):
            self.cancel(task.id, earlier.attempt)
        self._running[task.id] = _Running(task)
        self._process.send(Submit(task))

    def cancel(self, task_id: str, attempt: int) -> None:
        running = self._running.get(task_id)
        if self._process and running and running.attempt == attempt:
            del self._running[task_id]
            self._process.send(Cancel(task_id))

    def beat(self) -> None:
        """Kill an engine that has work and has long made no progress."""
        if self._process and self._watchdog.beat([running.tokens for running in self._running.values()]):
            log.error("The engine of %s has stopped making progress", self.name)
            self._process.kill()

    async def _run_once(self, turn: asyncio.Lock) -> None:
        async with AsyncExitStack() as stack:
            async with turn:
                process = await stack.enter_async_context(load_engine(self._program, self._keys))
            self._process = process
            self._watchdog.reset()
            self._report(replace(self.status, state="ready", info=process.info, problem=None))
            ending = await process.relay(self._deliver)
        log.error("The engine of %s stopped (%s). Restarting it", self.name, ending)
        self._process = None
        self._report(replace(self.status, state="loading"))  # first, so that a client's retry waits
        lost, self._running = self._running, {}
        self._on_events([Event(task, each.attempt, each.events, _CRASHED) for task, each in lost.items()])

    def _deliver(self, events: list[Event]) -> None:
        wanted = []
        for event in events:
            running = self._running.get(event.task)
            if running is None or running.attempt != event.attempt:
                continue  # it was in the pipe when its task was cancelled
            wanted.append(event)
            running.events += 1
            if isinstance(event.body, Accepted):
                running.tokens = max(map(len, event.body.prompts), default=0)
            elif isinstance(event.body, Output):
                running.tokens += 1
                self._watchdog.reset()
                if event.body.last:
                    self._restart_beats = 0
            if event.final:
                del self._running[event.task]
        self._on_events(wanted)

    def _report(self, status: ModelStatus) -> None:
        self.status = status
        self._first_load.set()
        self._on_change()
