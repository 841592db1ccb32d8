"""Running a server: the API, dispatch and the workers' links, on one listening socket."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from gpupool.api import create_app
from gpupool.protocol.timing import Timing
from gpupool.server.bus import Bus
from gpupool.server.credentials import Credentials
from gpupool.server.dispatch import Dispatcher
from gpupool.server.routes import server_routes
from gpupool.transport.pieces import PIECE_BYTES

_GRACE_SECONDS = 2.0  # for clients to take the error that ends their stream
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so they close first


class _HTTPServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The program handles them: it has more to stop than this server."""
        yield


@asynccontextmanager
async def serve(
    listener: socket.socket, credentials: Credentials, bus: Bus, timing: Timing
) -> AsyncIterator[Dispatcher]:
    """Serve while the block runs. Leaving ends every open stream with an error, and closes the listener."""
    dispatcher = Dispatcher(bus, credentials, timing)
    app = create_app(dispatcher)
    app.include_router(server_routes(dispatcher, bus, credentials, timing))
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ws_max_size=PIECE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # a link watches for silence by itself
    )
    http = _HTTPServer(config)
    async with dispatcher.listening():
        serving = asyncio.create_task(http.serve([listener]))
        try:
            yield dispatcher
        finally:
            dispatcher.stop()
            http.should_exit = True
            await asyncio.wait([serving], timeout=_GRACE_SECONDS)
            for connection in list(http.server_state.connections):
                connection.transport.abort()
            await serving
