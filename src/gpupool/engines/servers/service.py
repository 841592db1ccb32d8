"""Runs tasks on a server that is ready. Everything here happens on one event loop."""

import asyncio
from collections import defaultdict

from msgspec.structs import replace

from gpupool.engines.base import EventSink
from gpupool.engines.failures import failure_of
from gpupool.engines.servers.client import BrokenOff
from gpupool.engines.servers.connection import is_healthy
from gpupool.engines.servers.dialect import Dialect
from gpupool.engines.servers.run import Run
from gpupool.protocol.events import Event, Failed
from gpupool.protocol.tasks import GenerateTask

_EXIT_SECONDS = 2  # in which a launched server that has stopped answering is seen to exit, with its log


class Service:
    def __init__(self, dialect: Dialect, fingerprint: str, *, launched: bool) -> None:
        self.dialect = dialect
        self.fingerprint = fingerprint
        self._launched = launched
        self._loop = asyncio.get_running_loop()
        self._running: dict[asyncio.Task[None], Run] = {}
        self._latest: dict[str, asyncio.Task[None]] = {}  # by task id
        self._outbox: defaultdict[EventSink, list[Event]] = defaultdict(list)
        self._ending: Failed | None = None

    def submit(self, task: GenerateTask, sink: EventSink) -> None:
        self.cancel(task.id)
        run = Run(task, self.dialect, lambda event: self._post(sink, event))
        if self._ending:
            run.fail(self._ending)
            self._flush()
            return
        self._latest[task.id] = work = self._loop.create_task(self._answer(run))
        self._running[work] = run
        work.add_done_callback(self._forget)

    def cancel(self, task_id: str) -> None:
        if work := self._latest.pop(task_id, None):
            work.cancel()

    async def close(self, failure: Failed) -> None:
        self._ending = failure
        for task_id, work in list(self._latest.items()):
            self._running[work].fail(failure)
            self.cancel(task_id)
        self._flush()
        if self._running:
            await asyncio.wait(self._running)

    async def _answer(self, run: Run) -> None:
        try:
            await run.answer(self.fingerprint)
        except Exception as error:  # noqa: BLE001 (it is this task's failure, and no other's)
            run.fail(await self._diagnose(run, error))

    async def _diagnose(self, run: Run, error: Exception) -> Failed:
        failure = failure_of(error)
        if failure.code != "engine_error":
            return failure
        if not await is_healthy(self.dialect.client, type(self.dialect)):
            await asyncio.sleep(_EXIT_SECONDS * self._launched)
            return replace(failure, code="engine_crashed")
        # Another attempt is worth it only if this one got somewhere: otherwise they could go on for ever.
        if isinstance(error, BrokenOff) and run.advanced:
            return replace(failure, code="interrupted")
        return failure

    def _forget(self, work: asyncio.Task[None]) -> None:
        task_id = self._running.pop(work).task.id
        if self._latest.get(task_id) is work:
            del self._latest[task_id]

    def _post(self, sink: EventSink, event: Event) -> None:
        """The tokens of one of the server's steps arrive together, and leave as one message."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox[sink].append(event)

    def _flush(self) -> None:
        while self._outbox:
            sink, events = self._outbox.popitem()
            sink(events)
