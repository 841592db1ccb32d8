"""Asks for a credential on every HTTP route but the public ones, before any body is read."""

from dataclasses import replace
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gpupool.api.errors import error_response
from gpupool.api.service import Caller, CredentialError, TaskService
from gpupool.protocol.events import TaskError

MAX_LABEL = 256  # characters in a request's user or region

_PUBLIC = frozenset({"/", "/health", "/ready", "/openapi.json", "/docs"})
_HOW = "Send a key as `Authorization: Bearer KEY` or `X-API-Key: KEY`."


def is_public(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in _PUBLIC or path.startswith("/static/"))


def credentials(headers: Headers) -> list[str]:
    """Both are tried, since some clients fill the header that they do not use with a placeholder."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    found = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [credential.strip() for credential in found if credential.strip()]


def with_user(caller: Caller, user: str | None) -> Caller:
    """The `user` of a request's body outranks that of its headers."""
    return replace(caller, user=_label(user, "user")) if user else caller


def _label(text: str, source: str) -> str | None:
    if len(text) > MAX_LABEL or "\0" in text:
        message = f"`{source}` must be at most {MAX_LABEL} characters, with no NUL."
        raise TaskError("invalid_request", message, source)
    return text or None


async def _caller(request: Request) -> Caller:
    def header(name: str) -> str | None:
        return _label(unquote(request.headers.get(name, "").encode("latin-1")), name)

    caller: Caller = request.state.caller
    return replace(caller, user=header("X-OpenWebUI-User-Id"), region=header("X-Gpupool-Region"))


CurrentCaller = Annotated[Caller, Depends(_caller)]
"""A route's parameter of this type receives whoever made the request."""


async def _admin(caller: CurrentCaller) -> Caller:
    if not caller.admin:
        raise TaskError("forbidden", "Only the admin key may use this route.")
    return caller


AdminCaller = Annotated[Caller, Depends(_admin)]
"""The same, but any key other than the admin's gets 403."""


class RequireCredential:
    """WebSocket routes pass unchecked: each must guard itself."""

    def __init__(self, app: ASGIApp, service: TaskService) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or is_public(scope["method"], scope["path"]):
            return await self._app(scope, receive, send)
        offered = credentials(Headers(scope=scope))
        cause = "The API key is not valid on this server." if offered else "The request has no API key."
        for credential in offered:
            try:
                caller = await self._service.authenticate(credential)
            except CredentialError as error:
                caller, cause = None, str(error)
            if caller:
                scope.setdefault("state", {})["caller"] = caller
                return await self._app(scope, receive, send)
        refusal = error_response(
            scope, 401, f"{cause} {_HOW}", "invalid_api_key", headers={"WWW-Authenticate": "Bearer"}
        )
        await refusal(scope, receive, send)
