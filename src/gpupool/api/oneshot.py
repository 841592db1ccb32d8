"""Runs a task that has one result, for as long as its client listens."""

from typing import Generic, NamedTuple, TypeVar

from fastapi import Request

from gpupool.api.reply import while_connected
from gpupool.api.service import Caller, TaskService, provenance, route_header
from gpupool.protocol.media import MediaTask
from gpupool.protocol.orders import result_of

R = TypeVar("R")


class Performed(NamedTuple, Generic[R]):
    result: R
    headers: dict[str, str]  # for the reply
    provenance: dict[str, object]  # for a JSON reply's `gpupool`


async def perform(
    request: Request, service: TaskService, caller: Caller, task: MediaTask, expected: type[R]
) -> Performed[R]:
    """Raises `TaskError`. Read the request's body first."""

    async def run() -> Performed[R]:
        async with service.run(task, caller) as stream:
            headers = route_header(stream)
            result = result_of([output async for output in stream if output.last], expected)
            return Performed(result, headers, provenance(stream))

    return await while_connected(request, run())
