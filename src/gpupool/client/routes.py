"""The SDK's call for a model's route, and the channel that a session sends its steps through."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from gpupool.client.address import Address
from gpupool.client.base import Base
from gpupool.client.errors import RefusedError, RequestError
from gpupool.client.session import Session
from gpupool.client.wire import AsyncWire
from gpupool.protocol.routes import (
    ROUTES_PATH,
    STEPS_PATH,
    Route,
    RouteView,
    SessionError,
    StepReply,
    StepRequest,
)

_PATIENCE = 3600  # seconds. The server has deadlines of its own, for a load and for a step


class RouteCalls(Base):
    async def route(self, model: str) -> Route:
        """The workers that run a model, for `gpupool.distributed`. It waits for the model to load."""
        return Route(await _find(self._server, model), partial(_Channel, self._server.address))


class _Channel:
    def __init__(self, address: Address) -> None:
        self._server = Session(address, AsyncWire(address), _PATIENCE, max_retries=0)

    async def find(self, model: str) -> RouteView:
        with _as_session_error():
            return await _find(self._server, model)

    async def step(self, request: StepRequest) -> StepReply:
        with _as_session_error():
            return await self._server.request("POST", STEPS_PATH, StepReply, body=request)

    async def close(self) -> None:
        await self._server.wire.close()


async def _find(server: Session, model: str) -> RouteView:
    return await server.request("GET", ROUTES_PATH, RouteView, query={"model": model}, seconds=_PATIENCE)


@contextmanager
def _as_session_error() -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise SessionError(
            str(error), error.code, passing=error.passing, retry_after=error.retry_after
        ) from None
    except RequestError as error:
        raise SessionError(str(error), passing=error.passing) from None
