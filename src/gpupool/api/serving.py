"""Serves an application on a listening socket, inside a program that has more to run."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

_GRACE_SECONDS = 2.0  # for clients to take the error that ends their stream
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so they close first


class _HTTPServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The program handles them: it has more to stop than this server."""
        yield


class _WebSocket(WebSocketsSansIOProtocol):
    def send_receive_event_to_app(self) -> None:
        """Stops reading only once a message waits. Stopping for each one took a fifth of a server's time."""
        if self.read_paused or not self.queue.empty():
            super().send_receive_event_to_app()
        else:
            self.read_paused = True
            super().send_receive_event_to_app()
            self.read_paused = False


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket, **options: Any) -> AsyncIterator[None]:
    """`options` are uvicorn's. End the running tasks before leaving: their clients get only a moment."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws=options.pop("ws", _WebSocket),
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        **options,
    )
    http = _HTTPServer(config)
    running = asyncio.create_task(http.serve([listener]))
    try:
        yield
    finally:
        http.should_exit = True
        await asyncio.wait([running], timeout=_GRACE_SECONDS)
        for connection in list(http.server_state.connections):
            connection.transport.abort()
        await running
