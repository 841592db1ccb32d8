"""The bus between dispatch, the reconciler and workers' links: its messages, interface, and local form."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from msgspec import Struct

from gpupool.protocol.frames import Events, Standing, Status, ToWorker
from gpupool.protocol.pool_models import ModelView
from gpupool.protocol.rings import Hop

POOL = "pool"  # the subject of `Presence`. Each link and each dispatcher has a subject of its own
CATALOGUE = "catalogue"
RECONCILER = "reconciler"  # the subject of `InUse` and `Edited`


class Presence(Struct, frozen=True, tag="presence"):
    """A worker, as the server that holds its link sees it. Repeated while the link lasts."""

    worker: str
    link: str  # the subject that reaches it. Each connection has a new one
    since: float  # when it connected, in Unix seconds
    status: Status
    online: bool = True
    guest: bool = False  # by its enrolment, not by its own word


class Order(Struct, frozen=True, tag="order"):
    """From a dispatcher or the reconciler to a link."""

    reply_to: str
    frame: ToWorker


class Report(Struct, frozen=True, tag="report"):
    """From a link to the dispatcher that owns the tasks in it."""

    link: str
    frame: Events | Standing


class Catalogue(Struct, frozen=True, tag="catalogue"):
    """The pool's models and rings, from the reconciler. Repeated at each beat."""

    models: tuple[ModelView, ...]


class InUse(Struct, frozen=True, tag="in_use"):
    """From a dispatcher: tasks run on these models of the catalogue, or wait for them. Repeated meanwhile."""

    models: dict[str, bool]  # by id: whether a live request is among them


class Edited(Struct, frozen=True, tag="edited"):
    """The admin has changed the pool's models in the database."""


BusMessage = Presence | Order | Report | Catalogue | InUse | Edited | Hop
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
