"""Signs the admin in and out, and lets a session stand for the admin key on every route.

A credential travels only in `Authorization`, never in a cookie. A page of another origin cannot set that
header here, nor learn a session, so it can neither forge a request nor use up the admin's tries.
"""

import hmac
import math
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gpupool.api.auth import credentials
from gpupool.api.errors import error_response, json_response
from gpupool.protocol.events import TaskError
from gpupool.server.console.passes import PREFIXES, Pass, Passes
from gpupool.server.console.throttle import Throttle

SESSION_PATH = "/api/v1/console/session"

_WRONG_KEY = "That is not this pool's admin key. No other key can sign in."
_OLD_LINK = "That link has been used, or has expired. Sign in with the admin key, which is printed beside it."
_LONGEST_ADDRESS = 64  # a proxy on this machine may name the client as it likes


class ConsoleDoor:
    def __init__(self, app: ASGIApp, passes: Passes, admin_key: str) -> None:
        self._app = app
        self._passes = passes
        self._admin_key = admin_key
        self._throttle = Throttle()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = None
        if scope["type"] == "http" and (offered := credentials(Headers(scope=scope))):
            try:
                reply = await self._meet(scope, offered[0])
            except TaskError as error:
                reply = error_response(scope, 503, str(error), "unavailable", {"Retry-After": "5"})
        await (reply or self._app)(scope, receive, send)

    async def _meet(self, scope: Scope, credential: str) -> Response | None:
        """None lets the request go on."""
        action = scope["method"] if scope["path"] == SESSION_PATH else None
        if action == "POST":
            return await self._sign_in(scope, credential)
        session = self._passes.read(credential, "session")
        if session is None:
            return None
        if action == "DELETE":
            return await self._sign_out(session)
        if await self._passes.is_spent(session):
            return _refusal(scope, "This session was signed out. Sign in again.")
        MutableHeaders(scope=scope)["authorization"] = f"Bearer {self._admin_key}"
        return None

    async def _sign_in(self, scope: Scope, credential: str) -> Response:
        """Nothing is awaited between the throttle's check and a guess's count, so no burst slips through."""
        address, now = (scope.get("client") or ("",))[0][:_LONGEST_ADDRESS], time.monotonic()
        if link := self._passes.read(credential, "link"):  # it cannot be guessed, so guessers cannot bar it
            if not await self._passes.spend(link):
                return _refusal(scope, _OLD_LINK)
        elif wait := math.ceil(self._throttle.wait(address, now)):  # even for the right key, or it would tell
            message = f"Too many sign-ins have failed. Try again in {wait} s."
            return error_response(scope, 429, message, "rate_limited", {"Retry-After": str(wait)})
        elif not hmac.compare_digest(credential.encode(), self._admin_key.encode()):
            self._throttle.fail(address, now)
            return _refusal(scope, _OLD_LINK if credential.startswith(PREFIXES["link"]) else _WRONG_KEY)
        token = await self._passes.sign_in(address)
        return json_response({"token": token}, headers={"Cache-Control": "no-store"})

    async def _sign_out(self, session: Pass) -> Response:
        await self._passes.spend(session)
        return json_response({})


def _refusal(scope: Scope, message: str) -> Response:
    return error_response(scope, 401, message, "invalid_api_key", {"WWW-Authenticate": "Bearer"})
