"""`/v1/images/generations`."""

import base64
import time
from uuid import uuid4

from fastapi import APIRouter, Request, Response

from gpupool.api.auth import CurrentCaller, with_user
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.oneshot import perform
from gpupool.api.openapi import request_body
from gpupool.api.service import TaskService
from gpupool.protocol.images import ImageRequest
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import Images


def image_routes(service: TaskService, limits: Limits) -> APIRouter:
    router = APIRouter()

    @router.post("/images/generations", openapi_extra=request_body(ImageRequest))
    async def create_image(request: Request, caller: CurrentCaller) -> Response:
        body = await read_json(request, ImageRequest, limits)
        task = body.to_task(uuid4().hex, limits)
        done = await perform(request, service, with_user(caller, body.user), task, Images)
        reply = image_list(done.result, task.seed, as_urls=body.response_format == "url")
        return json_response(reply | {"gpupool": done.provenance}, headers=done.headers)

    return router


def image_list(result: Images, seed: int, *, as_urls: bool) -> dict[str, object]:
    key, prefix = ("url", "data:image/png;base64,") if as_urls else ("b64_json", "")
    data = [
        {key: prefix + base64.b64encode(png).decode(), "seed": seed + index}
        for index, png in enumerate(result.pngs)
    ]
    return {"created": int(time.time()), "data": data, "output_format": "png"}
