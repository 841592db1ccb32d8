"""The `/v1` routes of OpenAI's API."""

from functools import partial
from uuid import uuid4

from fastapi import APIRouter, Request, Response

from gpupool.api.auth import CurrentCaller, with_user
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.openai.audio import audio_routes
from gpupool.api.openai.chat import ChatFormat
from gpupool.api.openai.completions import CompletionFormat
from gpupool.api.openai.embeddings import embedding_routes
from gpupool.api.openai.images import image_routes
from gpupool.api.openai.responses import ResponsesFormat
from gpupool.api.openapi import request_body
from gpupool.api.reply import GenerationReply
from gpupool.api.service import ModelCard, TaskService
from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.openai.completions import CompletionRequest
from gpupool.protocol.openai.responses import ResponsesRequest


def openai_routes(service: TaskService, limits: Limits) -> APIRouter:
    router = APIRouter(prefix="/v1")
    for routes in (audio_routes, embedding_routes, image_routes):
        router.include_router(routes(service, limits))

    @router.post("/chat/completions", openapi_extra=request_body(ChatRequest))
    async def create_chat_completion(request: Request, caller: CurrentCaller) -> Response:
        body = await read_json(request, ChatRequest, limits)
        task = body.to_task(uuid4().hex, caller.key_id, limits)
        form = partial(ChatFormat, include_usage=body.include_usage)
        return GenerationReply(service, with_user(caller, body.user), task, form, streamed=bool(body.stream))

    @router.post("/completions", openapi_extra=request_body(CompletionRequest))
    async def create_completion(request: Request, caller: CurrentCaller) -> Response:
        body = await read_json(request, CompletionRequest, limits)
        task = body.to_task(uuid4().hex, caller.key_id, limits)
        form = partial(CompletionFormat, include_usage=body.include_usage)
        return GenerationReply(service, with_user(caller, body.user), task, form, streamed=bool(body.stream))

    @router.post("/responses", openapi_extra=request_body(ResponsesRequest))
    async def create_response(request: Request, caller: CurrentCaller) -> Response:
        body = await read_json(request, ResponsesRequest, limits)
        task = body.to_task(uuid4().hex, caller.key_id, limits)
        form = partial(ResponsesFormat, request=body)
        return GenerationReply(service, with_user(caller, body.user), task, form, streamed=bool(body.stream))

    @router.get("/models")
    async def list_models(caller: CurrentCaller) -> Response:
        return json_response(
            {"object": "list", "data": [_model(card) for card in await service.models(caller)]}
        )

    @router.get("/models/{model:path}")
    async def retrieve_model(model: str, caller: CurrentCaller) -> Response:
        if not model:  # the list's URL with a trailing slash
            return await list_models(caller)
        for card in await service.models(caller):
            if card.id.casefold() == model.casefold():
                return json_response(_model(card))
        message = f"The model {model[:200]!r} is not served here. GET /v1/models lists those that are."
        raise TaskError("model_not_found", message, "model")

    return router


def _model(card: ModelCard) -> dict[str, object]:
    return {
        "id": card.id,
        "object": "model",
        "created": card.created,
        "owned_by": "gpupool",
        "max_model_len": card.max_model_len,
    }
