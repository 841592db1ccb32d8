"""Runs a task for as long as its client listens, and sends the answer whole or as server-sent events."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gpupool.api.errors import json_response
from gpupool.api.generation import Generation
from gpupool.api.service import Caller, TaskService, route_header, route_text
from gpupool.protocol.events import Delta, Output, TaskError
from gpupool.protocol.tasks import GenerateTask

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 10.0  # no silence lasts twice this; proxies commonly give up at 60

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

logger = logging.getLogger(__name__)


class Format(Protocol):
    """One API's way to write one generation. Bytes are whole events, or empty."""

    def whole(self, choices: Sequence[Delta]) -> object: ...

    def opening(self) -> bytes: ...

    def events(self, output: Output) -> bytes: ...

    def closing(self) -> bytes: ...

    def failure(self, error: Exception) -> bytes: ...


class GenerationReply(Response):
    """Sends nothing until the task is accepted, so that a refusal still gets its own status."""

    def __init__(
        self,
        service: TaskService,
        caller: Caller,
        task: GenerateTask,
        make_format: Callable[[Generation], Format],
        *,
        streamed: bool,
    ) -> None:
        super().__init__()
        self._service = service
        self._caller = caller
        self._task = task
        self._make_format = make_format
        self._streamed = streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The reply ends only after the task's context is left: its end looks like a hang-up to `receive`.
        if self._streamed:
            events = _EventStream(send)
            moves = Headers(scope=scope).get("x-gpupool-moves", "").lower() == "true"
            await race(self._stream(events, moves), hang_up(receive), events.keep_alive())
        else:
            await race(self._whole(scope, receive, send), hang_up(receive))

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._service.run(self._task, self._caller) as stream:
            headers = route_header(stream)
            generation = Generation(self._task, stream)
            body = self._make_format(generation).whole(await generation.collect())
        await json_response(body, headers=headers)(scope, receive, send)

    async def _stream(self, events: "_EventStream", moves: bool) -> None:
        """With `moves`, a comment marks where the answer went on from another worker."""
        form: Format | None = None
        try:
            async with self._service.run(self._task, self._caller) as stream:
                generation = Generation(self._task, stream)
                form = self._make_format(generation)
                await events.start(route_header(stream))
                await events.write(form.opening())
                recoveries = stream.recoveries
                async for output in generation.outputs():
                    if moves and recoveries != stream.recoveries:
                        recoveries = stream.recoveries
                        await events.write(f": moved {route_text(stream)}\n\n".encode())
                    await events.write(form.events(output))
                ending = form.closing()
        except Exception as error:
            if form is None:
                raise
            if not isinstance(error, TaskError):
                logger.exception("The stream of task %s failed", self._task.id)
            ending = form.failure(error)
        await events.end(ending)


class _EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._open = False
        self._silent = True

    async def start(self, headers: dict[str, str]) -> None:
        raw = Headers(_STREAM_HEADERS | headers).raw
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        self._open = True

    async def write(self, events: bytes) -> None:
        if events:
            self._silent = False
            await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def end(self, events: bytes) -> None:
        self._open = False
        await self._send({"type": "http.response.body", "body": events})

    async def keep_alive(self) -> None:
        """A flag and a slow tick, where a timeout around each token would cost a timer per token."""
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._open and self._silent:
                await self.write(b": keep-alive\n\n")


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """What `work` gives. It is cancelled if the client hangs up. Read the request's body first."""
    results: list[T] = []

    async def finish() -> None:
        results.append(await work)

    await race(finish(), hang_up(request.receive))
    if not results:
        raise ClientDisconnect
    return results[0]


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def race(*runners: Coroutine[Any, Any, None]) -> None:
    """Runs until one ends, then cancels the rest and waits for them. A failure is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(runner) for runner in runners]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
