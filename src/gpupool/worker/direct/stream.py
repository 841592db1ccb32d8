"""One direct task's events, held between its engine and a client that may be slow."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from gpupool.protocol.events import Accepted, Event, Failed, Output, TaskError
from gpupool.protocol.frames import WINDOW
from gpupool.protocol.tasks import Task
from gpupool.worker.outflow import Outflow


class DirectStream:
    """Implements `TaskStream`. Its client gets the same window and patience as the server does."""

    accepted: Accepted  # once `open` has returned
    recoveries = 0

    def __init__(self, task: Task, route: tuple[str, ...], patience: int, cancel: Callable[[], None]) -> None:
        self.route = route
        self._cancel = cancel
        self._outflow = Outflow((task.id, task.attempt), patience)
        self._due: deque[Event] = deque()  # at most a window
        self._arrived = asyncio.Event()

    def deliver(self, events: list[Event]) -> None:
        for event in events:
            self._hold(self._outflow.add(event))

    def beat(self) -> None:
        if not self._outflow.final:
            self._hold(self._outflow.beat())

    async def open(self) -> None:
        accepted = await self._take()
        assert isinstance(accepted, Accepted)
        self.accepted = accepted

    async def __aiter__(self) -> AsyncIterator[Output]:
        while True:
            output = await self._take()
            assert isinstance(output, Output)
            yield output
            if output.last:
                return

    def _hold(self, events: list[Event]) -> None:
        if events:
            self._due += events
            self._arrived.set()
            if isinstance(events[-1].body, Failed):  # the engine is still at work on a task that timed out
                self._cancel()

    async def _take(self) -> Accepted | Output:
        while not self._due:
            self._arrived.clear()
            await self._arrived.wait()
        event = self._due.popleft()
        self._hold(self._outflow.grant(event.index + 1 + WINDOW))
        if isinstance(body := event.body, Failed):
            raise TaskError(body.code, body.message, body.param, body.retry_after)
        return body
