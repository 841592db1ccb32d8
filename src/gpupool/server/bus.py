"""The bus between dispatch and the workers' links: its messages, its interface, and the one in process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from msgspec import Struct

from gpupool.protocol.frames import Events, Standing, Status, ToWorker

POOL = "pool"  # the subject of `Presence`. Each link and each dispatcher has a subject of its own


class Presence(Struct, frozen=True, tag="presence"):
    """A worker, as the server that holds its link sees it. Repeated while the link lasts."""

    worker: str
    link: str  # the subject that reaches it. Each connection has a new one
    since: float  # when it connected, in Unix seconds
    status: Status
    online: bool = True
    guest: bool = False  # by its enrolment, not by its own word


class Order(Struct, frozen=True, tag="order"):
    """From a dispatcher to a link."""

    reply_to: str
    frame: ToWorker


class Report(Struct, frozen=True, tag="report"):
    """From a link to the dispatcher that owns the tasks in it."""

    link: str
    frame: Events | Standing


BusMessage = Presence | Order | Report
Handler = Callable[[BusMessage], None]


class Bus(Protocol):
    """Delivers a message at most once, and one publisher's messages in order. It may drop any of them."""

    def publish(self, subject: str, message: BusMessage) -> None:
        """Never blocks, and never calls a handler before it returns."""

    def subscribe(self, subject: str, handler: Handler) -> AbstractAsyncContextManager[None]: ...


class LocalBus:
    """The bus of a server that has no replicas."""

    def __init__(self) -> None:
        self._handlers: dict[str, list[Handler]] = {}

    def publish(self, subject: str, message: BusMessage) -> None:
        asyncio.get_running_loop().call_soon(self._deliver, subject, message)

    @asynccontextmanager
    async def subscribe(self, subject: str, handler: Handler) -> AsyncIterator[None]:
        handlers = self._handlers.setdefault(subject, [])
        handlers.append(handler)
        try:
            yield
        finally:
            handlers.remove(handler)
            if not handlers:
                del self._handlers[subject]

    def _deliver(self, subject: str, message: BusMessage) -> None:
        for handler in self._handlers.get(subject, ()):
            handler(message)
