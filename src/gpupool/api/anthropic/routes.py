"""The `/v1/messages` routes."""

from uuid import uuid4

from fastapi import APIRouter, Request, Response

from gpupool.api.anthropic.message import MessageFormat
from gpupool.api.auth import MAX_LABEL, CurrentCaller, with_user
from gpupool.api.body import read_json
from gpupool.api.errors import ANTHROPIC_PATH, json_response
from gpupool.api.generation import Generation
from gpupool.api.openapi import request_body
from gpupool.api.reply import GenerationReply, while_connected
from gpupool.api.service import Caller, TaskService
from gpupool.protocol.anthropic.messages import MessagesRequest
from gpupool.protocol.limits import Limits
from gpupool.protocol.tasks import GenerateTask


def anthropic_routes(service: TaskService, limits: Limits) -> APIRouter:
    router = APIRouter(prefix=ANTHROPIC_PATH)

    @router.post("", openapi_extra=request_body(MessagesRequest))
    async def create_message(request: Request, caller: CurrentCaller) -> Response:
        body = await read_json(request, MessagesRequest, limits)
        task = body.to_task(uuid4().hex, caller.key_id, limits)
        user = (body.metadata and body.metadata.user_id) or ""  # Anthropic allows a longer one than we keep
        caller = with_user(caller, user[:MAX_LABEL])
        return GenerationReply(service, caller, task, MessageFormat, streamed=bool(body.stream))

    @router.post("/count_tokens", openapi_extra=request_body(MessagesRequest))
    async def count_message_tokens(request: Request, caller: CurrentCaller) -> Response:
        body = await read_json(request, MessagesRequest, limits)
        task = body.to_count(uuid4().hex, caller.key_id, limits)
        return json_response({"input_tokens": await while_connected(request, count(task, caller))})

    async def count(task: GenerateTask, caller: Caller) -> int:
        async with service.run(task, caller) as stream:
            generation = Generation(task, stream)
            await generation.collect()
            return generation.usage().prompt_tokens

    return router
