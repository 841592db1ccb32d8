"""Opening the outbound WebSocket that a link runs over, and saying why when it cannot be opened."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import httpx2
import msgspec
from websockets.asyncio.client import connect
from websockets.asyncio.connection import Connection
from websockets.exceptions import (
    ConnectionClosed,
    InvalidMessage,
    InvalidProxy,
    InvalidStatus,
    WebSocketException,
)
from websockets.http11 import Response

from gpupool.host.sockets import limit_unsent
from gpupool.protocol.enrolment import Refusal
from gpupool.transport.pieces import PIECE_BYTES, LinkError
from gpupool.transport.tls import PinMismatch, pinned, unverified
from gpupool.transport.url import reach


class Refused(LinkError):
    """The server itself turned the credential away."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.code = refusal.code


@dataclass(frozen=True)
class Remote:
    """A server, and how far to trust it."""

    url: str  # as `server_url` gives it
    pin: str | None = None  # counts whatever `verify` says
    verify: bool = True
    timeout: float = 30  # seconds to connect
    direct: bool = False  # ignore the proxy variables, as is always done for loopback

    def __str__(self) -> str:
        """The URL, with its host in the user's own script."""
        url = httpx2.URL(self.url)
        return self.url.replace(url.raw_host.decode(), url.host, 1)

    @property
    def proxied(self) -> bool:
        """Whether the proxy variables apply."""
        return not self.direct and reach(self.url) != "loopback"

    def tls(self) -> ssl.SSLContext | None:
        if not self.url.startswith("https:"):
            return None
        if self.pin:
            return pinned(self.pin)
        return httpx2.create_ssl_context() if self.verify else unverified()

    def get(self, path: str, credential: str | None = None) -> httpx2.Response:
        """A plain request. Raises `LinkError`."""
        headers = {"Authorization": f"Bearer {credential}"} if credential else {}
        try:
            verify = self.tls() or True
            return httpx2.get(
                self.url + path, headers=headers, verify=verify, trust_env=self.proxied, timeout=self.timeout
            )
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:
            # Their text may hold a proxy's password.
            raise LinkError(
                f"Cannot reach {self} ({type(error).__name__}). `gpupool doctor` says why"
            ) from error


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """None is followed: a credential goes only where the user sent it."""
        return exc


class WebSocket:
    """A `Socket` over a connection of the websockets library."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.local_host: str = (connection.local_address or ("",))[0]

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
async def dial(remote: Remote, path: str, credential: str) -> AsyncIterator[WebSocket]:
    """Raises `LinkError`."""
    try:
        connection = await _Connect(
            "ws" + remote.url.removeprefix("http") + path,
            additional_headers={"Authorization": f"Bearer {credential}"},
            proxy=remote.proxied or None,
            ssl=remote.tls(),
            open_timeout=remote.timeout,
            compression=None,
            max_size=PIECE_BYTES,
            ping_interval=None,
        )
    except InvalidStatus as error:
        raise _turned_away(error.response) from error
    # The last two are a proxy's: its URL cannot be parsed, or it needs the SOCKS library.
    except (OSError, WebSocketException, ValueError, ImportError) as error:
        raise LinkError(_cause(error, remote)) from error
    try:
        # A connection that has already been reset says so at its first use, as a `LinkError`.
        if not connection.transport.is_closing():
            with suppress(OSError):
                limit_unsent(connection.transport.get_extra_info("socket"))
        yield WebSocket(connection)
    finally:
        connection.transport.abort()  # a closing handshake would wait for a peer that may be gone


def _turned_away(response: Response) -> LinkError:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Refused(msgspec.json.decode(response.body, type=Refusal))
    status = response.status_code
    if moved := response.headers.get_all("Location"):
        return LinkError(f"it redirects to {moved[0]!r:.200}; use that address")
    if status >= 500:
        return LinkError(f"it answered {status}; the server behind a proxy may be down")
    return LinkError(
        f"it answered {status}; check that the port is gpupool's, and that any proxy forwards WebSockets"
    )


def _cause(error: Exception, remote: Remote) -> str:
    match error:
        case PinMismatch():
            return "its certificate is not the one that the invite pinned; ask the admin for a new invite"
        case ssl.SSLCertVerificationError():
            return (
                f"its certificate is not trusted: {error.verify_message}; name its authority in "
                "SSL_CERT_FILE, or set server.verify_ssl to false"
            )
        case ssl.SSLError():
            return f"TLS failed with {error.reason}; if the server has none, use http://"
        case socket.gaierror():
            return "no host of that name was found; replace any placeholder with the server's address"
        case TimeoutError():
            return f"no answer in {remote.timeout:g} s (server.timeout); check the address and any firewall"
        case ConnectionRefusedError():
            return "nothing listens there; check the port, and that the server runs"
        case InvalidMessage():
            return "the answer is not HTTP; check the port, and whether the server needs https://"
        case InvalidProxy() | ValueError():  # their own text may hold the proxy's password
            return "a proxy variable, such as HTTPS_PROXY, is not valid; write it like http://HOST:PORT"
        case _:
            return str(error) or type(error).__name__
