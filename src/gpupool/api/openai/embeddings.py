"""`/v1/embeddings`, and `/v1/rerank` as Cohere and Jina shape it."""

import base64
from uuid import uuid4

from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from gpupool.api.auth import CurrentCaller, with_user
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.oneshot import perform
from gpupool.api.openapi import request_body
from gpupool.api.service import TaskService
from gpupool.protocol.embeddings import Document, EmbeddingRequest, RerankRequest, floats, ranking, usage_of
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import Embeddings, Relevance, RerankTask


def embedding_routes(service: TaskService, limits: Limits) -> APIRouter:
    router = APIRouter()

    @router.post("/embeddings", openapi_extra=request_body(EmbeddingRequest))
    async def create_embedding(request: Request, caller: CurrentCaller) -> Response:
        body = await read_json(request, EmbeddingRequest, limits)
        task = body.to_task(uuid4().hex, limits)
        done = await perform(request, service, with_user(caller, body.user), task, Embeddings)
        reply = embedding_list(done.result, task.model, in_base64=body.encoding_format == "base64")
        return json_response(reply | {"gpupool": done.provenance}, headers=done.headers)

    @router.post("/rerank", openapi_extra=request_body(RerankRequest))
    async def rerank(request: Request, caller: CurrentCaller) -> Response:
        body = await read_json(request, RerankRequest, limits)
        task = body.to_task(uuid4().hex, limits)
        done = await perform(request, service, with_user(caller, body.user), task, Relevance)
        reply = ranked_list(done.result, task, body.top_n, with_documents=body.return_documents is not False)
        return json_response(reply | {"gpupool": done.provenance}, headers=done.headers)

    return router


def embedding_list(result: Embeddings, model: str, *, in_base64: bool) -> dict[str, object]:
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector).decode() if in_base64 else floats(vector),
        }
        for index, vector in enumerate(result.vectors)
    ]
    return {"object": "list", "data": data, "model": model, "usage": usage_of(result)}


def ranked_list(
    result: Relevance, task: RerankTask, top_n: int | None, *, with_documents: bool
) -> dict[str, object]:
    results = ranking(result, top_n)
    if with_documents:
        results = [replace(each, document=Document(task.documents[each.index])) for each in results]
    return {"id": f"rerank-{task.id}", "model": task.model, "results": results, "usage": usage_of(result)}
