"""The workers that run a model, in layer order, and the way to send them a session's steps."""

from collections.abc import Callable, Sequence
from typing import Annotated, Protocol, Self, overload

from msgspec import Meta, Struct

from gpupool.errors import GpupoolError
from gpupool.protocol.assignments import Label, ModelName
from gpupool.protocol.rings import BlockRange

ROUTES_PATH = "/api/v1/routes"
STEPS_PATH = "/api/v1/routes/steps"

_Rows = Annotated[int, Meta(ge=0, lt=2**31)]


class WorkerInfo(Struct, frozen=True):
    worker_id: str
    name: str
    blocks: BlockRange
    region: str = ""
    guest: bool = False
    relayed: bool = False  # the hop to it passes through the server


class RouteView(Struct, frozen=True):
    model: str
    workers: Annotated[tuple[WorkerInfo, ...], Meta(min_length=1)]
    context: int  # tokens
    fingerprint: str  # routes with the same one compute the same states


class StepRequest(Struct, frozen=True):
    """`HiddenTask` explains the fields."""

    model: ModelName
    head: Label  # the id of the route's first worker, which holds the session
    session: Label
    position: _Rows = 0
    max_length: _Rows = 0
    states: bytes | None = None
    layers: BlockRange | None = None


class StepReply(Struct, frozen=True):
    states: bytes
    fingerprint: str


class SessionError(GpupoolError):
    """A session's step, or its way to a model, failed."""

    def __init__(
        self,
        message: str,
        code: str | None = None,
        *,
        passing: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code  # the server's, if it answered
        self.passing = passing  # the same call may work later
        self.retry_after = retry_after  # seconds


class Channel(Protocol):
    """A connection to the server. Each call is one try, and raises `SessionError`."""

    async def find(self, model: str) -> RouteView: ...

    async def step(self, request: StepRequest) -> StepReply: ...

    async def close(self) -> None: ...


class Route(Sequence[WorkerInfo]):
    """It outlives the client that found it."""

    def __init__(self, view: RouteView, open_channel: Callable[[], Channel]) -> None:
        self.view = view
        self.open_channel = open_channel

    @property
    def model(self) -> str:
        return self.view.model

    async def refresh(self) -> Self:
        """Become the route that the model has now."""
        channel = self.open_channel()
        try:
            self.view = await channel.find(self.model)
        finally:
            await channel.close()
        return self

    @overload
    def __getitem__(self, index: int) -> WorkerInfo: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[WorkerInfo]: ...
    def __getitem__(self, index: int | slice) -> WorkerInfo | Sequence[WorkerInfo]:
        return self.view.workers[index]

    def __len__(self) -> int:
        return len(self.view.workers)

    def __repr__(self) -> str:
        stages = ", ".join(f"{each.name} {each.blocks.start}:{each.blocks.end}" for each in self)
        return f"Route({self.model}: {stages})"
