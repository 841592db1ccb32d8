"""Follows each HTTP request: gives it an id, logs its end, and knows which are under way."""

import asyncio
import re
import time
import uuid
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpupool.api.errors import HUNG_UP
from gpupool.host.logs import request_id, trace

ID_HEADER = "X-Request-Id"

_FIT_ID = re.compile(r"[!-~]{1,200}")
_SECRET = re.compile(r"\b(gp[a-z]?-)[\w.=-]{40,}")  # a key or a token, sent by mistake in place of its id
_PROBES = frozenset({"/health", "/ready", "/metrics"})


class Traffic:
    def __init__(self, count: Callable[[str, int], None] = lambda handler, status: None) -> None:
        """`count` hears of each request that has ended: the name of its route, if any, and its status."""
        self.closing = False  # replies end their connections, so that a client's retry can go elsewhere
        self._count = count
        self._under_way: dict[asyncio.Task[object], Scope] = {}

    async def handle(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            request_id.set("")  # a connection's context may be left from its last request
            return await app(scope, receive, send)
        offered = Headers(scope=scope).get(ID_HEADER, "")
        name = offered if _FIT_ID.fullmatch(offered) else f"req_{uuid.uuid4().hex}"
        request_id.set(name)  # never reset: uvicorn logs an exception later, in this same task
        status, began, task = HUNG_UP, time.monotonic(), asyncio.current_task()
        assert task

        def sending(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", name.encode())]
                if self.closing:
                    message["headers"].append((b"connection", b"close"))
            return send(message)

        self._under_way[task] = scope
        try:
            await app(scope, receive, sending)
        finally:
            del self._under_way[task]
            self._count(getattr(scope.get("route"), "name", ""), status)
            if scope["path"] not in _PROBES:
                trace(
                    "request.ended",
                    name,
                    method=scope["method"],
                    path=_SECRET.sub(r"\1***", scope["path"][:1000])[:200],
                    status=status,
                    key_id=_key_id(scope),
                    seconds=round(time.monotonic() - began, 4),
                )

    async def finish(self) -> None:
        """Waits for the requests that keys' holders have made so far."""
        if tasks := [task for task, scope in self._under_way.items() if _key_id(scope)]:
            await asyncio.wait(tasks)


def _key_id(scope: Scope) -> str | None:
    return getattr(scope.get("state", {}).get("caller"), "key_id", None)
