"""The route that tells a load balancer whether to send requests here."""

from typing import Annotated

from fastapi import APIRouter, Query

from gpupool.protocol.events import TaskError
from gpupool.server.bus import Bus
from gpupool.server.dispatch import Dispatcher

NeedModel = Annotated[bool, Query(description="False for a balancer, through which workers link too")]


def readiness_routes(dispatcher: Dispatcher, bus: Bus) -> APIRouter:
    router = APIRouter()

    @router.head("/ready", include_in_schema=False)
    @router.get("/ready")
    async def ready(need_model: NeedModel = True) -> dict[str, str]:
        """200 once a model can answer, else 503. It is 503 too while the server drains, or lacks its bus."""
        if dispatcher.stopping:
            raise TaskError("unavailable", "The server is shutting down.")
        if not bus.connected:
            raise TaskError("unavailable", "The server cannot reach NATS.")
        if need_model and not dispatcher.ready:
            raise TaskError("unavailable", "No model is ready.")
        return {"status": "ready"}

    return router
