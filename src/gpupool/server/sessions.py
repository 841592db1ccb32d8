"""The routes behind `gpupool.distributed`: which workers run a model, and one step of a session on them."""

from typing import Annotated
from uuid import uuid4

from fastapi import APIRouter, Query, Request, Response

from gpupool.api.auth import CurrentCaller
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.openapi import request_body
from gpupool.api.reply import while_connected
from gpupool.api.service import Caller
from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import HiddenStates, HiddenTask
from gpupool.protocol.orders import result_of
from gpupool.protocol.rings import BlockRange
from gpupool.protocol.routes import ROUTES_PATH, STEPS_PATH, RouteView, StepReply, StepRequest, WorkerInfo
from gpupool.server.dispatch import Dispatcher, Stream
from gpupool.server.keys import Meter
from gpupool.server.terms import LIVE, Terms


def session_routes(dispatcher: Dispatcher, meter: Meter, limits: Limits) -> APIRouter:
    router = APIRouter()

    async def run(task: HiddenTask, caller: Caller, terms: Terms) -> tuple[Stream, HiddenStates]:
        async with meter.run(task, caller, terms) as stream:
            return stream, result_of([output async for output in stream if output.last], HiddenStates)

    @router.get(ROUTES_PATH)
    async def find_route(
        request: Request, caller: CurrentCaller, model: Annotated[str, Query(max_length=4096)]
    ) -> Response:
        """The workers that would serve this key now, in layer order. It waits for the model to load."""
        # Closing a session that never began costs nothing, and is dispatched as any request is.
        probe = HiddenTask(uuid4().hex, 0, 0, None, id=uuid4().hex, model=model)
        stream, result = await while_connected(request, run(probe, caller, LIVE))
        return json_response(_view(dispatcher, stream, result.layers))

    @router.post(STEPS_PATH, openapi_extra=request_body(StepRequest))
    async def run_step(request: Request, caller: CurrentCaller) -> Response:
        """Run hidden states through a route's layers, or without `states` close the session."""
        step = await read_json(request, StepRequest, limits)
        fields = step.session, step.position, step.max_length, step.states, step.layers
        task = HiddenTask(*fields, id=uuid4().hex, model=step.model)
        stream, result = await while_connected(request, run(task, caller, Terms(worker=step.head)))
        return json_response(StepReply(result.states, stream.accepted.fingerprint))

    return router


def _view(dispatcher: Dispatcher, stream: Stream, layers: int) -> RouteView:
    head = stream.worker
    machine = dispatcher.pool.machines.get(head.worker)
    offer = machine.offers.get(stream.model) if machine else None
    if offer is None or not offer.ready:
        raise TaskError("unavailable", "The model's workers have just changed. Ask again.", retry_after=1)
    workers = [
        WorkerInfo(head.worker, head.status.name, BlockRange(0, layers), head.status.region, head.guest)
    ]
    if offer.ring:
        workers = [
            WorkerInfo(each.worker_id, each.worker, each.layers, each.region, each.guest, each.relayed)
            for each in offer.ring.members
        ]
    return RouteView(stream.model, tuple(workers), offer.context, stream.accepted.fingerprint)
