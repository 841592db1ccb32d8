"""Opening the outbound WebSocket that a link runs over."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from gpupool.host.sockets import limit_unsent
from gpupool.transport.link import Socket
from gpupool.transport.pieces import PIECE_BYTES, LinkError


class _ClientSocket:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def send(self, data: bytes) -> None:
        try:
            await self._connection.send(data)
        except ConnectionClosed as error:
            raise LinkError("the connection closed") from error

    async def receive(self) -> bytes:
        try:
            return await self._connection.recv(decode=False)
        except ConnectionClosed as error:
            raise LinkError("the connection closed") from error


@asynccontextmanager
async def dial(url: str, credential: str, *, direct: bool) -> AsyncIterator[Socket]:
    """Connect to an http or https URL; if `direct`, whatever the proxy variables say. Raises `LinkError`."""
    try:
        connection = await connect(
            "ws" + url.removeprefix("http"),
            additional_headers={"Authorization": f"Bearer {credential}"},
            proxy=None if direct else True,
            compression=None,
            max_size=PIECE_BYTES,
            ping_interval=None,
        )
    except (OSError, WebSocketException) as error:
        raise LinkError(f"cannot connect to {url}: {error}") from error
    try:
        limit_unsent(connection.transport.get_extra_info("socket"))
        yield _ClientSocket(connection)
    finally:
        connection.transport.abort()  # a closing handshake would wait for a peer that may be gone
