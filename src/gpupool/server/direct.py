"""Sends a client to the nearest worker that takes direct calls, with a ticket for it."""

import ipaddress
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from gpupool.api.auth import MAX_LABEL, CurrentCaller
from gpupool.api.errors import json_response
from gpupool.api.service import Caller
from gpupool.protocol import job_kinds
from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import Direct, ModelStatus
from gpupool.protocol.media import ModelType
from gpupool.protocol.task_types import serves
from gpupool.protocol.tickets import (
    NEAREST_PATH,
    TICKET_SECONDS,
    Nearest,
    Ticket,
    sign_ticket,
    url_reach,
    usable_models,
)
from gpupool.server.bus import Presence
from gpupool.server.dispatch import Dispatcher
from gpupool.server.keys import Meter
from gpupool.server.keys.registry import Key
from gpupool.server.terms import LIVE

_POOL_WIDE_LIMITS = ("requests_per_minute", "max_concurrent", "token_budget")
_INSTEAD = "Send the request through the server."


def direct_routes(dispatcher: Dispatcher, meter: Meter) -> APIRouter:
    router = APIRouter()

    @router.get(NEAREST_PATH)
    async def nearest_worker(
        request: Request,
        caller: CurrentCaller,
        job_type: str,
        model: str | None = None,
        region: Annotated[str | None, Query(max_length=MAX_LABEL)] = None,
    ) -> Response:
        """`region` stands for the header `X-Gpupool-Region`."""
        needed = job_kinds.job_type(job_type)
        model = None if job_kinds.means_default(needed, {"model": model}) else model or None
        caller = replace(caller, region=region or caller.region)
        key = _ticketable(await meter.check(caller, None))
        await meter.admit(caller, model)
        if model:
            dispatcher.outlook(model, caller, LIVE)  # raises for a model that the pool does not have
        workers = dispatcher.eligible(caller)
        for worker, direct, models in _offers(workers, caller, model, needed, _is_local(request)):
            now = time.time()
            expires_at = min(now + TICKET_SECONDS, key.expires_at or now + TICKET_SECONDS)
            ticket = sign_ticket(
                Ticket(worker.worker, caller.key_id, caller.models, expires_at), direct.secret
            )
            names = tuple(each.names[0] for each in models)
            nearest = Nearest(
                worker.worker, direct.url.rstrip("/"), ticket, expires_at - now, worker.status.region, names
            )
            return json_response(nearest, headers={"Cache-Control": "no-store"})
        raise TaskError(
            "unavailable",
            "No worker that this key may use takes direct calls for that now: its owner must set "
            f"direct.enabled and, for clients on other machines, direct.public_url. {_INSTEAD}",
        )

    return router


def _ticketable(key: Key) -> Key:
    if limits := [limit for limit in _POOL_WIDE_LIMITS if getattr(key, limit) is not None]:
        raise TaskError(
            "forbidden",
            f"This key gets no ticket, since a worker cannot enforce its {' and '.join(limits)}. {_INSTEAD}",
        )
    return key


def _offers(
    workers: Iterable[Presence], caller: Caller, model: str | None, needed: ModelType, local: bool
) -> Iterator[tuple[Presence, Direct, list[ModelStatus]]]:
    """Those that the client can call, in the order given, each with the models that it may use there."""
    reachable = ("network", "machine") if local else ("network",)
    for worker in workers:
        direct = worker.status.direct
        models = [each for each in usable_models(worker.status, caller.models) if serves(each.type, needed)]
        names = {name.casefold() for each in models for name in each.names}
        if direct and url_reach(direct.url) in reachable and (model.casefold() in names if model else names):
            yield worker, direct, models


def _is_local(request: Request) -> bool:
    """To any other client, a loopback URL would mean the client's own machine."""
    try:
        return ipaddress.ip_address(request.client.host if request.client else "").is_loopback
    except ValueError:  # a proxy may forward any text as the address
        return False
