"""Asks for a credential on every HTTP route but the public ones, before any body is read."""

from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gpupool.api.errors import error_response
from gpupool.api.service import Caller, TaskService

_PUBLIC = frozenset({"/", "/health", "/ready", "/openapi.json", "/docs"})
_HOW = "Send a key as `Authorization: Bearer KEY` or `X-API-Key: KEY`."


def is_public(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in _PUBLIC or path.startswith("/static/"))


def credentials(headers: Headers) -> list[str]:
    """Both are tried, since some clients fill the header that they do not use with a placeholder."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    found = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [credential.strip() for credential in found if credential.strip()]


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


CurrentCaller = Annotated[Caller, Depends(_caller)]
"""A route's parameter of this type receives whoever made the request."""


class RequireCredential:
    """WebSocket routes pass unchecked: each must guard itself."""

    def __init__(self, app: ASGIApp, service: TaskService) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or is_public(scope["method"], scope["path"]):
            return await self._app(scope, receive, send)
        offered = credentials(Headers(scope=scope))
        for credential in offered:
            if caller := await self._service.authenticate(credential):
                scope.setdefault("state", {})["caller"] = caller
                return await self._app(scope, receive, send)
        cause = "The API key is not valid on this server." if offered else "The request has no API key."
        refusal = error_response(
            401, f"{cause} {_HOW}", "invalid_api_key", headers={"WWW-Authenticate": "Bearer"}
        )
        await refusal(scope, receive, send)
