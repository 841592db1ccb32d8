"""Gives the installers, and the server's own package, to machines that are invited or have joined."""

import asyncio
from functools import cache

from fastapi import Response
from fastapi.responses import PlainTextResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gpupool.api.auth import credentials
from gpupool.api.errors import error_response
from gpupool.errors import GpupoolError
from gpupool.host.installation import shipped
from gpupool.protocol.enrolment import INVITE_PREFIX, Enrolled, Refusal
from gpupool.protocol.join_lines import INSTALLER_PATHS, PACKAGE_PATH
from gpupool.server.enrolment.roll import Enrolment
from gpupool.server.package import own_wheel

_INSTALLERS = {path: name for name, path in INSTALLER_PATHS.items()}
_PRIVATE = {"Cache-Control": "no-store"}


class PackageDoor:
    """Middleware that takes these routes past the check of keys: they need an invite or a worker's token."""

    def __init__(self, app: ASGIApp, enrolment: Enrolment) -> None:
        self._app = app
        self._enrolment = enrolment
        self._wheel = cache(own_wheel)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "GET" or scope["path"] not in (PACKAGE_PATH, *_INSTALLERS):
            return await self._app(scope, receive, send)
        try:
            reply = await self._answer(scope)
        except GpupoolError as error:
            reply = error_response(scope, 503, str(error), "unavailable")
        await reply(scope, receive, send)

    async def _answer(self, scope: Scope) -> Response:
        secret = next(iter(credentials(Headers(scope=scope))), "").partition(".")[0]  # less an invite's pin
        installer = _INSTALLERS.get(scope["path"])
        verdict: Enrolled | Refusal | None
        if not secret.startswith(INVITE_PREFIX):
            verdict = await self._enrolment.authenticate(secret)
        elif installer:  # even if the invite has ended: a piped `curl` cannot say so, but the installer can
            verdict = await self._enrolment.check_invite(secret)
        else:
            verdict = await self._enrolment.check_standing(secret)
        if isinstance(verdict, Refusal):
            return error_response(scope, 401, verdict.message, "invalid_api_key")
        if installer:
            return PlainTextResponse(await asyncio.to_thread(shipped, installer), headers=_PRIVATE)
        wheel = await asyncio.to_thread(self._wheel)
        named = {"Content-Disposition": f'attachment; filename="{wheel.name}"'}
        return Response(wheel.content, media_type="application/zip", headers=_PRIVATE | named)
