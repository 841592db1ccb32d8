"""`inference(params)` for any type of job, written once over an engine's `submit` and `cancel`."""

import uuid
from collections.abc import Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from msgspec import to_builtins

from gpupool.engines.base import BaseEngine
from gpupool.protocol.events import Accepted, Event, Failed, Output, TaskError
from gpupool.protocol.job_kinds import JOB_KINDS, job_order
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import ModelType
from gpupool.protocol.openai.decoding import invalid


def run_job(engine: BaseEngine, kind: ModelType, params: Mapping[str, Any]) -> dict[str, Any]:
    """It blocks, with or without a running event loop. Failures are `TaskError`s."""
    model = engine.config.get("model_id") or type(engine).__name__
    order = job_order(kind, params, uuid.uuid4().hex, "", Limits(), model)
    if order.file_id:
        raise invalid("file_id", "Only a server has files. Give the file's bytes in the params.")
    arrivals: SimpleQueue[Sequence[Event]] = SimpleQueue()
    events: list[Event] = []
    engine.submit(order.task, arrivals.put)
    try:
        while not (events and events[-1].final):
            events += arrivals.get()
    finally:
        engine.cancel(order.task.id)  # on Ctrl-C
    result: dict[str, Any] = to_builtins(JOB_KINDS[kind].result(order, *read_events(events)))
    return result


def read_events(events: Sequence[Event]) -> tuple[Accepted, list[Output]]:
    """All of an ended task's events. Raises if it failed."""
    accepted, *rest = map(event_body, events)
    assert isinstance(accepted, Accepted)
    return accepted, [body for body in rest if isinstance(body, Output)]


def event_body(event: Event) -> Accepted | Output:
    body = event.body
    if isinstance(body, Failed):
        raise TaskError(body.code, body.message, body.param)
    return body
