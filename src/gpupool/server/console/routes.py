"""The console's routes for the pool's traffic, and for every model that the pool can serve."""

import time
from collections import defaultdict
from typing import Annotated

from fastapi import APIRouter, Query, Response

from gpupool.api.auth import AdminCaller
from gpupool.api.errors import json_response
from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.pool_models import ModelState, ModelView, PartView
from gpupool.server.bus import Presence
from gpupool.server.console.history import KEPT_SECONDS, SHORTEST_SPAN
from gpupool.server.console.sampler import Sampler
from gpupool.server.dispatch.pool import Pool

PREFIX = "/api/v1/console"

_BEST_FIRST: tuple[ModelState, ...] = ("ready", "loading", "downloading", "idle")


def console_routes(pool: Pool, sampler: Sampler) -> APIRouter:
    router = APIRouter(prefix=PREFIX, tags=["console"])

    @router.get("/traffic")
    async def show_traffic(
        _: AdminCaller, seconds: Annotated[int, Query(ge=SHORTEST_SPAN, le=KEPT_SECONDS)] = 600
    ) -> Response:
        """Throughput and the wait for a first token, of all replicas, over the last `seconds`."""
        return json_response(sampler.history.chart(seconds, time.time()))

    @router.get("/models")
    async def list_all_models(_: AdminCaller) -> Response:
        """Those of `/api/v1/models`, and then the whole models that workers name themselves."""
        return json_response([*pool.catalogue.models, *_own_models(pool)])

    return router


def _own_models(pool: Pool) -> list[ModelView]:
    placed = {
        (part.worker_id, each.model.casefold()) for each in pool.catalogue.models for part in each.parts
    }
    holders: dict[str, list[tuple[Presence, ModelStatus]]] = defaultdict(list)
    for worker in pool.workers:
        for model in worker.status.models if worker.online else ():
            if not model.assigned and (worker.worker, model.model.casefold()) not in placed:
                holders[model.model.casefold()].append((worker, model))
    return [_view(held) for _, held in sorted(holders.items())]


def _view(held: list[tuple[Presence, ModelStatus]]) -> ModelView:
    parts = tuple(_part(*each) for each in held)
    lent = {
        part.state
        for part, (worker, _) in zip(parts, held, strict=True)
        if worker.status.lending.state == "online"
    }
    state = next((each for each in _BEST_FIRST if each in lent), None)
    failure = next((model.problem for _, model in held if model.problem), None)
    first = min(held, key=lambda each: each[0].guest)[1]  # a guest's word counts only where there is no other
    return ModelView(
        model=first.model,
        alias=first.alias,
        type=first.type,
        state=state or "unavailable",
        problem=None if state else failure or "None of its machines is lending now.",
        context=max(model.context or 0 for _, model in held),
        parts=parts,
        needs_guests=all(worker.guest for worker, _ in held),
    )


def _part(worker: Presence, model: ModelStatus) -> PartView:
    where = worker.worker, worker.status.name, model.layers, None, False
    return PartView(*where, "downloading" if model.download else model.state, model.download)
