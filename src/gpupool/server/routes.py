"""The routes that the server adds to the API: readiness, the list of workers, and their link."""

import logging
from typing import Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import BaseModel

from gpupool.api.auth import credentials as offered_credentials
from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import LINK_PATH
from gpupool.protocol.timing import Timing
from gpupool.server.bus import Bus, Presence
from gpupool.server.credentials import Credentials
from gpupool.server.dispatch import Dispatcher
from gpupool.server.gateway import Gateway
from gpupool.transport.pieces import LinkError

log = logging.getLogger(__name__)


class EngineView(BaseModel):
    model: str
    alias: str | None
    device: str
    kernels: Literal["tuned", "plain"]
    context: int
    spilled_bytes: int


class WorkerView(BaseModel):
    id: str
    name: str
    status: Literal["online", "offline"]
    region: str
    loaded_models: list[str]
    engines: list[EngineView]


def server_routes(dispatcher: Dispatcher, bus: Bus, credentials: Credentials, timing: Timing) -> APIRouter:
    router = APIRouter()

    @router.head("/ready", include_in_schema=False)
    @router.get("/ready")
    async def ready() -> dict[str, str]:
        """200 once a model can answer, else 503."""
        if not dispatcher.ready:
            raise TaskError("unavailable", "No model is ready.")
        return {"status": "ready"}

    @router.get("/api/v1/workers")
    async def list_workers() -> list[WorkerView]:
        return [_view(worker) for worker in dispatcher.pool.workers]

    @router.websocket(LINK_PATH)
    async def link(websocket: WebSocket) -> None:
        tokens = offered_credentials(websocket.headers)
        worker = await credentials.worker(tokens[0]) if tokens else None
        if worker is None:
            await websocket.close()  # before the handshake ends, this is a 403
            return
        await websocket.accept()
        try:
            await Gateway(worker, _ServerSocket(websocket), bus, timing).run()
        except LinkError as error:
            level = logging.DEBUG if dispatcher.stopping else logging.WARNING
            log.log(level, "The link to worker %s ended: %s", worker, error)

    return router


def _view(worker: Presence) -> WorkerView:
    status = worker.status
    loaded = [
        model.info for model in status.models if worker.online and model.state == "ready" and model.info
    ]
    return WorkerView(
        id=worker.worker,
        name=status.name,
        status="online" if worker.online else "offline",
        region=status.region,
        loaded_models=[info.model for info in loaded],
        engines=[EngineView.model_validate(info, from_attributes=True) for info in loaded],
    )


class _ServerSocket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def send(self, data: bytes) -> None:
        try:
            await self._websocket.send_bytes(data)
        except (WebSocketDisconnect, RuntimeError) as error:  # the latter, once uvicorn has closed it
            raise LinkError("the connection closed") from error

    async def receive(self) -> bytes:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise LinkError("the connection closed")
        data: bytes | None = message.get("bytes")
        if data is None:
            raise LinkError("a message is text, not bytes")
        return data
