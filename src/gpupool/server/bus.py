"""The bus between dispatch, the reconciler and workers' links: its messages, interface, and local form."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from msgspec import Struct

from gpupool.protocol.events import Failed
from gpupool.protocol.frames import Events, Standing, Status, ToWorker
from gpupool.protocol.lanes import Lane
from gpupool.protocol.pool_models import ModelView
from gpupool.protocol.rings import Hop

POOL = "pool"  # the subject of `Presence`. Each link and each dispatcher has a subject of its own
CATALOGUE = "catalogue"
RECONCILER = "reconciler"  # the subject of `InUse` and `Edited`
ELECTION = "election"
REVOKED = "revoked"
CENSUS = "census"  # the subject of `Tasks`
DEPARTED = "departed"
SERVED = "served"
PRIVATE = ("link.", "dispatch.")  # a subject that begins so has one listener in the whole pool

UNSENDABLE = Failed("invalid_request", "The request holds text that is not Unicode or a number past 64 bits.")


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


class Running(Struct, frozen=True, array_like=True):
    worker: str
    model: str  # as a `Submit` names it
    lane: Lane
    count: int


class Waiting(Struct, frozen=True, array_like=True):
    region: str | None
    lane: Lane
    count: int
    longest: int  # beats


class Tasks(Struct, frozen=True, tag="tasks"):
    """What one dispatcher has under way. Repeated at each beat."""

    replica: str  # the subject of its dispatcher
    running: tuple[Running, ...]
    waiting: tuple[Waiting, ...]


class Departed(Struct, frozen=True, tag="departed"):
    """A dispatcher has fallen silent, so nobody reads what its tasks produce."""

    replica: str


class Leading(Struct, frozen=True, tag="leading"):
    """From the replica whose reconciler decides. Repeated at each beat."""

    term: int  # higher for a later holder of the lock
    locked: bool  # False: it cannot reach the database, and may have lost the lock


class Revoked(Struct, frozen=True, tag="revoked"):
    """A key or a worker has been revoked in the database."""

    id: str


class Served(Struct, frozen=True, tag="served"):
    """What a replica's metrics rose by in one tick of the console's charts."""

    at: int  # the tick's start, in Unix seconds
    tokens: int
    requests: int
    recoveries: int
    first_tokens: tuple[tuple[float, int], ...]  # seconds, and how many came within them


BusMessage = (
    Presence
    | Order
    | Report
    | Catalogue
    | InUse
    | Edited
    | Hop
    | Tasks
    | Departed
    | Leading
    | Revoked
    | Served
)
Handler = Callable[[BusMessage], None]


class Bus(Protocol):
    """Delivers a message at most once, and one publisher's on one subject in order. It may drop any."""

    @property
    def connected(self) -> bool:
        """False while it cannot reach the other replicas."""

    def publish(self, subject: str, message: BusMessage) -> None:
        """Never blocks, and never calls a handler before it returns."""

    def subscribe(self, subject: str, handler: Handler) -> AbstractAsyncContextManager[None]: ...


class LocalBus:
    """The bus of a server that has no replicas."""

    connected = True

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
