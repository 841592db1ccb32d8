"""The admin's routes for the pool's models."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fastapi import APIRouter, Request, Response

from gpupool.api.auth import AdminCaller
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.openapi import request_body
from gpupool.protocol.limits import Limits
from gpupool.protocol.pool_models import (
    MODELS_PATH,
    PLAN_PATH,
    UNLOAD_PATH,
    ModelName,
    ModelRequest,
    ModelView,
)
from gpupool.server.dispatch import Dispatcher
from gpupool.server.models.reconciler import Reconciler
from gpupool.server.models.registry import Registry, examine


def model_routes(
    registry: Registry, reconciler: Reconciler, dispatcher: Dispatcher, limits: Limits
) -> APIRouter:
    router = APIRouter()

    async def until_listed(model: str, shows: Callable[[ModelView | None], bool]) -> None:
        """So that the admin's next request meets the change. It is stored in any case."""
        with suppress(TimeoutError):
            async with asyncio.timeout(dispatcher.timing.silence):
                while not shows(dispatcher.pool.listed.get(model.casefold())):
                    await dispatcher.changed()

    @router.get(MODELS_PATH)
    async def list_pool_models(_: AdminCaller) -> Response:
        """The models that were added, and those split by hand: where each is, and what it lacks."""
        return json_response(dispatcher.pool.catalogue.models)

    @router.post(PLAN_PATH, openapi_extra=request_body(ModelRequest))
    async def plan_model(request: Request, _: AdminCaller) -> Response:
        """Where a model would go, and how fast it would run. No weights are downloaded."""
        model = await asyncio.to_thread(examine, await read_json(request, ModelRequest, limits), share=False)
        return json_response(await reconciler.preview(model))

    @router.post(MODELS_PATH, openapi_extra=request_body(ModelRequest))
    async def add_model(request: Request, _: AdminCaller) -> Response:
        """Adding it again changes its options. One that fits nowhere is placed once there is room."""
        model = await asyncio.to_thread(examine, await read_json(request, ModelRequest, limits), share=True)
        plan = await reconciler.preview(model)
        await registry.add(model)
        await until_listed(model.model, lambda view: view is not None and view.added_at == model.added_at)
        return json_response(plan)

    @router.post(UNLOAD_PATH, openapi_extra=request_body(ModelName))
    async def unload_model(request: Request, _: AdminCaller) -> Response:
        """It leaves memory once its tasks have ended. The next request loads it again."""
        model = await registry.unload((await read_json(request, ModelName, limits)).model)
        return json_response(ModelName(model.model))

    @router.delete(MODELS_PATH)
    async def remove_model(model: str, _: AdminCaller) -> Response:
        """`model` is its id or alias. Its running requests end in an error."""
        removed = await registry.remove(model)
        await until_listed(removed.model, lambda view: view is None or view.added_at is None)
        return json_response(ModelName(removed.model))

    return router
