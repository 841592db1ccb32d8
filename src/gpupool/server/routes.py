"""The route that tells a load balancer whether to send requests here."""

from fastapi import APIRouter

from gpupool.protocol.events import TaskError
from gpupool.server.dispatch import Dispatcher


def readiness_routes(dispatcher: Dispatcher) -> APIRouter:
    router = APIRouter()

    @router.head("/ready", include_in_schema=False)
    @router.get("/ready")
    async def ready() -> dict[str, str]:
        """200 once a model can answer, else 503."""
        if not dispatcher.ready:
            raise TaskError("unavailable", "No model is ready.")
        return {"status": "ready"}

    return router
