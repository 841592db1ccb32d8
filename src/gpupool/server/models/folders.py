"""Gives workers the files of a model that is a folder on the server."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Response
from fastapi.responses import FileResponse, PlainTextResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gpupool.api.auth import credentials
from gpupool.api.errors import HANDLERS, error_response, json_response
from gpupool.hub import span_digest
from gpupool.hub.identity import file_digest
from gpupool.protocol.enrolment import Refusal
from gpupool.protocol.events import TaskError
from gpupool.server.enrolment import Enrolment
from gpupool.server.models.entry import FILES_PATH, PoolModel
from gpupool.server.models.registry import Registry

_Offset = Annotated[int, Query(ge=0, le=2**50)]


class FolderDoor:
    """Middleware that takes these routes past the check of keys: they need a worker's token instead."""

    def __init__(self, app: ASGIApp, registry: Registry, enrolment: Enrolment) -> None:
        self._app = app
        self._enrolment = enrolment
        self._files = FastAPI(openapi_url=None, exception_handlers=HANDLERS)
        self._files.include_router(_routes(registry))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(FILES_PATH + "/"):
            return await self._app(scope, receive, send)
        await (await self._refusal(scope) or self._files)(scope, receive, send)

    async def _refusal(self, scope: Scope) -> Response | None:
        token = next(iter(credentials(Headers(scope=scope))), "")
        try:
            worker = await self._enrolment.authenticate(token)
        except TaskError as error:
            return error_response(scope, 503, str(error), "unavailable")
        if isinstance(worker, Refusal):
            return error_response(scope, 401, "This route takes only a worker's token.", "invalid_api_key")
        return None


def _routes(registry: Registry) -> APIRouter:
    """A file is named by its checksum, so only those that were listed on adding the model can be."""
    router = APIRouter(prefix=FILES_PATH + "/{version}")

    async def shared(version: str) -> list[PoolModel]:
        """Folders with the same contents have one version."""
        listed = (each for model in await registry.models() for each in (model, model.draft) if each)
        if not (same := [each for each in listed if each.version == version]):
            raise TaskError("not_found", "The pool no longer has that model.")
        return same

    async def find(version: str, sha256: str) -> Path:
        *others, last = await shared(version)
        for model in others:
            with suppress(TaskError):
                return await asyncio.to_thread(_unchanged, model, sha256)
        return await asyncio.to_thread(_unchanged, last, sha256)

    @router.get("/manifest")
    async def list_files(version: str) -> Response:
        return json_response((await shared(version))[0].files)

    @router.get("/{sha256}")
    async def get_file(version: str, sha256: str) -> Response:
        return FileResponse(await find(version, sha256), media_type="application/octet-stream")

    @router.get("/{sha256}/digest")
    async def get_digest(version: str, sha256: str, start: _Offset, end: _Offset) -> Response:
        return PlainTextResponse(
            await asyncio.to_thread(span_digest, await find(version, sha256), start, end)
        )

    return router


def _unchanged(model: PoolModel, sha256: str) -> Path:
    """Else two stages could each take a sound range of different weights."""
    if not (listed := next((file for file in model.files or () if file.sha256 == sha256), None)):
        raise TaskError("not_found", "The model has no such file.")
    path = Path(model.model, listed.name)
    try:
        if path.stat().st_size == listed.size and file_digest(path) == sha256:
            return path
        fate = "has changed"
    except OSError as error:
        fate = f"cannot be read ({error.strerror})"
    remedy = "The admin must add the model again, from a folder that any replica has at the same path."
    raise TaskError("conflict", f"{listed.name} {fate} on the server. {remedy}")
