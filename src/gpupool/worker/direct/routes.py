"""A worker's direct application: OpenAI's routes, and `/health`, `/status` and `/inference`."""

import asyncio
import time
from contextlib import suppress
from uuid import uuid4

import msgspec
from fastapi import FastAPI, Request, Response

from gpupool.api import create_app
from gpupool.api.auth import CurrentCaller
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.openapi import request_body
from gpupool.api.reply import while_connected
from gpupool.api.service import Caller
from gpupool.protocol.events import ErrorCode, Failed, TaskError
from gpupool.protocol.frames import Status
from gpupool.protocol.job_kinds import JOB_KINDS, job_order, job_type, means_default
from gpupool.protocol.limits import Limits
from gpupool.protocol.orders import JobKind, Order
from gpupool.protocol.task_types import media_bytes
from gpupool.protocol.tickets import (
    Activity,
    Card,
    DirectHealth,
    DirectStatus,
    GPUInfo,
    InferenceReply,
    InferenceRequest,
)
from gpupool.worker.direct.service import DirectService

# The engine's own verdicts on a job. Any other failure says that the worker did not take or keep it.
_VERDICTS: frozenset[ErrorCode] = frozenset(
    {"invalid_request", "context_length_exceeded", "engine_error", "engine_crashed", "timeout"}
)


def direct_app(service: DirectService, offered: list[str], limits: Limits) -> FastAPI:
    """`offered` are the task types in the owner's settings."""
    desk = service.worker.desk
    types = tuple(kind for kind in offered if kind in JOB_KINDS)

    def activity() -> Activity:
        return "busy" if desk.running else "idle"

    app = create_app(service, limits, lambda: DirectHealth("healthy", service.worker_id, activity(), types))

    @app.get("/status")
    async def status(caller: CurrentCaller) -> Response:
        now = service.worker.status()
        accepting = bool(service.usable(caller)) and desk.accepting
        current = next(iter(desk.running), None)
        return json_response(
            DirectStatus(
                service.worker_id, activity(), types, current, len(desk.running), _gpus(now), accepting
            )
        )

    @app.post("/inference", openapi_extra=request_body(InferenceRequest))
    async def inference(request: Request, caller: CurrentCaller) -> Response:
        """Runs one job at once. It is not stored, and ends if its client hangs up."""
        body = await read_json(request, InferenceRequest, limits)
        if (kind := job_type(body.type)) not in types:
            raise TaskError("invalid_request", f"This worker's owner does not offer {kind} jobs.", "type")
        default = service.only_model(kind, caller) if body.params.get("model") is None else None
        if means_default(kind, body.params):
            with suppress(TaskError):  # among several, it may be an alias
                default = service.only_model(kind, caller)
        order = job_order(kind, body.params, uuid4().hex, caller.key_id, limits, default)
        if order.file_id:
            raise TaskError("invalid_request", "Only the server has files. Send the job there.", "file_id")
        seconds = body.timeout_seconds or JOB_KINDS[kind].default_timeout(media_bytes(order.task))
        began = time.monotonic()
        outcome = await while_connected(request, _outcome(service, JOB_KINDS[kind], order, caller, seconds))
        elapsed = round(1000 * (time.monotonic() - began))
        if isinstance(outcome, Failed):
            return json_response(InferenceReply(False, None, outcome.message, outcome.code, elapsed))
        return json_response(InferenceReply(True, msgspec.to_builtins(outcome), None, None, elapsed))

    return app


async def _outcome(
    service: DirectService, kind: JobKind, order: Order, caller: Caller, seconds: float
) -> object:
    """The job's result, or a `Failed`."""
    try:
        async with asyncio.timeout(seconds), service.run(order.task, caller) as stream:
            return kind.result(order, stream.accepted, [output async for output in stream])
    except TimeoutError:
        return Failed("timeout", f"The job did not end in {seconds:g} s. Raise timeout_seconds.")
    except TaskError as error:
        if error.failure.code not in _VERDICTS:
            raise
        return error.failure


def _gpus(status: Status) -> GPUInfo:
    cards = status.hardware.cards if status.hardware else ()
    return GPUInfo(len(cards), tuple(Card(name, round(size / 2**30, 1)) for name, size in cards))
