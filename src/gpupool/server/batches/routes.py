"""The routes of `/v1/files` and `/v1/batches`."""

import asyncio
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse

from gpupool.api.auth import CurrentCaller
from gpupool.api.body import read_json, uploaded
from gpupool.api.errors import json_response
from gpupool.api.openapi import form_body, request_body
from gpupool.protocol.batches import BatchRequest
from gpupool.protocol.openai.decoding import invalid
from gpupool.server.batches.blobs import disk_errors
from gpupool.server.batches.service import Batches
from gpupool.server.jobs.idempotency import IdempotencyKey

_PURPOSES = ("batch", "user_data")
_HOW = "Send a multipart form with `file` and `purpose`."
_UPLOAD = form_body({"purpose": {"enum": _PURPOSES}}, "purpose")
_INERT = {"X-Content-Type-Options": "nosniff"}  # a browser must not take a user's file for a page


def batch_routes(batches: Batches) -> APIRouter:
    router = APIRouter(prefix="/v1")
    files, limits = batches.files, batches.limits

    @router.post("/files", openapi_extra=_UPLOAD)
    async def create_file(request: Request, caller: CurrentCaller) -> Response:
        await batches.meter.admit(caller, None)
        async with uploaded(request, limits, "max_file_bytes", _HOW, disk_errors) as (upload, form):
            if (purpose := form.get("purpose")) not in _PURPOSES:
                raise invalid("purpose", "`purpose` must be `batch`, or `user_data` for a job's recording.")
            return json_response(await files.add(caller, upload.file, upload.filename or "", str(purpose)))

    @router.get("/files")
    async def list_files(
        caller: CurrentCaller,
        purpose: Annotated[str | None, Query(pattern=r"^[\w-]*$")] = None,
        order: Literal["asc", "desc"] = "desc",
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        after: str | None = None,
    ) -> Response:
        return json_response(await files.page(caller, limit, after, purpose, oldest_first=order == "asc"))

    @router.get("/files/{file_id}")
    async def retrieve_file(file_id: str, caller: CurrentCaller) -> Response:
        return json_response(await files.get(caller, file_id))

    @router.get("/files/{file_id}/content")
    async def download_file(file_id: str, caller: CurrentCaller) -> Response:
        file, path = await files.locate(caller, file_id)
        if path is None:
            name = quote(file.filename, safe="")
            headers = {
                "Content-Length": str(file.bytes),
                "Content-Disposition": f"attachment; filename*=utf-8''{name}",
            }
            return StreamingResponse(files.contents(file), 200, _INERT | headers, "application/octet-stream")
        with disk_errors():
            stat = await asyncio.to_thread(path.stat)
        return FileResponse(
            path, 200, _INERT, "application/octet-stream", filename=file.filename, stat_result=stat
        )

    @router.delete("/files/{file_id}")
    async def delete_file(file_id: str, caller: CurrentCaller) -> Response:
        return json_response(await files.remove(caller.key_id, file_id))

    @router.post("/batches", openapi_extra=request_body(BatchRequest))
    async def create_batch(
        request: Request, caller: CurrentCaller, idempotency_key: IdempotencyKey = None
    ) -> Response:
        body = await read_json(request, BatchRequest, limits)
        return json_response(await batches.create(caller, body, idempotency_key))

    @router.get("/batches")
    async def list_batches(
        caller: CurrentCaller, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
    ) -> Response:
        return json_response(await batches.page(caller, limit, after))

    @router.get("/batches/{batch_id}")
    async def retrieve_batch(batch_id: str, caller: CurrentCaller) -> Response:
        return json_response(await batches.get(caller, batch_id))

    @router.get("/batches/{batch_id}/results")
    async def batch_results(batch_id: str, caller: CurrentCaller) -> Response:
        """A line of JSON for each request that has ended so far, in the order of the input."""
        return StreamingResponse(await batches.results(caller, batch_id), 200, _INERT, "application/jsonl")

    @router.post("/batches/{batch_id}/cancel")
    async def cancel_batch(batch_id: str, caller: CurrentCaller) -> Response:
        return json_response(await batches.cancel(caller, batch_id))

    @router.post("/batches/{batch_id}/retry")
    async def retry_batch(batch_id: str, caller: CurrentCaller) -> Response:
        """Queues its failed and cancelled lines again."""
        return json_response(await batches.retry(caller, batch_id))

    @router.delete("/batches/{batch_id}")
    async def delete_batch(batch_id: str, caller: CurrentCaller) -> Response:
        """Erases a batch that has ended, and its results. Its files stay."""
        return json_response(await batches.remove(caller.key_id, batch_id))

    return router
