"""Where peers connect: a TLS WebSocket that opens only to the holder of an inlet's name."""

import asyncio
import logging
import socket
import ssl
import tempfile
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from gpupool.protocol.enrolment import Refusal
from gpupool.protocol.rings import Hop, Ping, Pong
from gpupool.protocol.timing import Timing
from gpupool.transport.certificate import key_pem, new_key, self_signed
from gpupool.transport.dial import WebSocket
from gpupool.transport.gauge import answer
from gpupool.transport.link import Link
from gpupool.transport.pieces import PIECE_BYTES, LinkError
from gpupool.transport.tls import pin_of

HOPS_PATH = "/hops"
PeerFrame = Hop | Ping | Pong
PEER_FRAMES: msgspec.msgpack.Decoder[PeerFrame] = msgspec.msgpack.Decoder(PeerFrame)

_REFUSAL = msgspec.json.encode(Refusal("unknown_worker", "This machine is in no such ring.")).decode()
_QUIET = logging.Logger(__name__, logging.CRITICAL)  # every stranger's failed handshake would be an error


@cache
def credentials() -> tuple[ssl.SSLContext, str]:
    """A context and its pin. They last as long as the process: the server passes the pin on."""
    key = new_key()
    certificate = self_signed(key, [x509.DNSName("peer")])
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.TemporaryDirectory() as folder:  # OpenSSL takes a key only from a file
        file = Path(folder, "peer.pem")
        file.write_bytes(key_pem(key) + certificate.public_bytes(Encoding.PEM))
        context.load_cert_chain(file)
    return context, pin_of(certificate)


async def accept_peers(
    listener: socket.socket,
    inlets: Container[str],
    deliver: Callable[[Hop], None],
    timing: Timing,
    carry: Callable[[Link[PeerFrame], Callable[[PeerFrame], None]], Awaitable[None]],
) -> None:
    """Serve until cancelled. `carry` runs a link."""
    connections: set[ServerConnection] = set()

    def admit(connection: ServerConnection, request: Request) -> Response | None:
        if _inlet(request) in inlets:
            return None
        return connection.respond(HTTPStatus.UNAUTHORIZED, _REFUSAL)

    async def attend(connection: ServerConnection) -> None:
        assert connection.request is not None
        inlet, link = _inlet(connection.request), Link(WebSocket(connection), PEER_FRAMES, timing)

        def handle(frame: PeerFrame) -> None:
            if inlet not in inlets:
                raise LinkError("its ring has ended")
            if isinstance(frame, Ping):
                answer(link, frame)
            elif isinstance(frame, Hop) and frame.inlet == inlet:
                deliver(frame)

        connections.add(connection)
        try:
            with suppress(LinkError):
                await carry(link, handle)
        finally:
            connections.remove(connection)
            connection.transport.abort()

    server = await serve(
        attend,
        sock=listener,
        ssl=credentials()[0],
        process_request=admit,
        server_header=None,
        compression=None,
        max_size=PIECE_BYTES,
        ping_interval=None,
        logger=_QUIET,
    )
    try:
        await asyncio.Future()
    finally:
        server.server.close()
        for connection in connections:
            connection.transport.abort()  # a closing handshake would wait for a peer that may be gone


def _inlet(request: Request) -> str:
    return "".join(request.headers.get_all("Authorization")).removeprefix("Bearer ")
