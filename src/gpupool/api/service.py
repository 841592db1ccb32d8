"""What the routes need from whoever mounts them: submit a task, get its events."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import quote

from gpupool.errors import GpupoolError
from gpupool.protocol.events import Accepted, Output
from gpupool.protocol.tasks import Task


@dataclass(frozen=True)
class Caller:
    """Whoever presented a valid credential."""

    key_id: str  # never the secret. It salts the prefix cache
    admin: bool = False
    allow_guests: bool = False
    models: frozenset[str] | None = None  # the names that it may use, casefolded. None: all
    user: str | None = None  # of this request: divides turns and usage within the key
    region: str | None = None  # that this request prefers


@dataclass(frozen=True)
class ModelCard:
    id: str
    created: int  # Unix seconds
    max_model_len: int


class CredentialError(GpupoolError):
    """Raised by `authenticate` in place of None, where its holder should hear why."""


class TaskStream(Protocol):
    @property
    def accepted(self) -> Accepted: ...

    @property
    def route(self) -> tuple[str, ...]:
        """The names of the workers that now serve the task, in layer order."""

    @property
    def recoveries(self) -> int: ...

    def __aiter__(self) -> AsyncIterator[Output]:
        """Ends after the last output, or raises `TaskError`."""


def route_text(stream: TaskStream) -> str:
    return ",".join(quote(name, safe="") for name in stream.route)


def route_header(stream: TaskStream) -> dict[str, str]:
    return {"X-Gpupool-Route": route_text(stream)}


def provenance(stream: TaskStream) -> dict[str, object]:
    """A reply's `gpupool`."""
    return {"route": stream.route, "recoveries": stream.recoveries}


class TaskService(Protocol):
    async def authenticate(self, credential: str) -> Caller | None: ...

    async def models(self, caller: Caller) -> Sequence[ModelCard]: ...

    def run(self, task: Task, caller: Caller) -> AbstractAsyncContextManager[TaskStream]:
        """Entering waits for `Accepted`, or raises `TaskError`. Leaving early cancels the task."""
