"""Opens a worker's direct port, and tells the server where it is."""

import asyncio
import ipaddress
import logging
import os
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gpupool.api.serving import serving
from gpupool.config import ConfigError, DirectConfig, WorkerConfig
from gpupool.host.sockets import listen
from gpupool.protocol.frames import Direct
from gpupool.protocol.limits import Limits
from gpupool.protocol.tickets import url_reach
from gpupool.protocol.timing import Timing
from gpupool.transport.url import server_url
from gpupool.worker.direct.routes import direct_app
from gpupool.worker.direct.service import DirectService
from gpupool.worker.worker import Worker

log = logging.getLogger(__name__)

# The worker needs the other half of its file descriptors for its link and its engines.
MAX_CONNECTIONS = 512 if sys.platform == "win32" else min(512, os.sysconf("SC_OPEN_MAX") // 2)


@asynccontextmanager
async def serve_direct(
    worker: Worker, config: WorkerConfig, worker_id: str, timing: Timing
) -> AsyncIterator[None]:
    """It goes around `worker.running()`, whose end stops its tasks."""
    service = DirectService(worker, worker_id, config.direct.api_key, timing)
    app = direct_app(service, config.types, Limits())
    with _listen(config.direct) as listener:
        worker.direct = Direct(_url(config.direct, listener), service.secret)
        async with serving(app, listener, http=_Connection, ws="none"), asyncio.TaskGroup() as group:
            watching = group.create_task(service.watch())
            log.info("Taking direct calls at %s", worker.direct.url)
            yield
            watching.cancel()


class _Connection(HttpToolsProtocol):
    """One too many closes the oldest that has no request under way, which may be itself."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.opened = time.monotonic()
        super().connection_made(transport)
        held = [each for each in self.connections if isinstance(each, _Connection)]
        held = [each for each in held if not each.transport.is_closing()]
        if len(held) > MAX_CONNECTIONS:
            idle = (each for each in held if each.cycle is None or each.cycle.response_complete)
            min(idle, key=lambda each: each.opened).transport.abort()


def _listen(direct: DirectConfig) -> socket.socket:
    try:
        return listen(direct.host, direct.port)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not a host"
        raise ConfigError(
            f"Cannot take direct calls on {direct.host} port {direct.port}: {cause}. "
            "Set direct.host to one of this machine's addresses, and direct.port to a free port"
        ) from None


def _url(direct: DirectConfig, listener: socket.socket) -> str:
    if direct.public_url:
        return _checked(direct.public_url)
    host, port = listener.getsockname()[:2]
    if (address := ipaddress.ip_address(host)).is_unspecified:
        host = "127.0.0.1" if address.version == 4 else "::1"
        log.warning("The server will send no other machine here until direct.public_url says how to come")
    return str(httpx2.URL(scheme="http", host=host, port=port))


def _checked(public_url: str) -> str:
    try:
        url = server_url(public_url)
        if url_reach(url) is None:
            raise ValueError("it is no address that a client may be sent to")
    except ValueError as error:
        raise ConfigError(
            f"direct.public_url cannot be used: {error}. Write it like https://lab.example.com:8080"
        ) from None
    return url
