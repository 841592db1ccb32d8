"""An HTTP client that costs far less than the servers that it loads, so that a thousand fit on one core."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast

import httptools
from scale_workers import TOKEN

_TOKEN = TOKEN.encode()


class Connection(asyncio.Protocol):
    def __init__(self, key: str) -> None:
        self.tokens = 0  # in all its replies
        self._key = key
        self._parser = httptools.HttpResponseParser(self)
        self._latest = b""
        self._ended = asyncio.Event()
        self._whole = False

    async def post(self, path: str, body: object) -> None:
        """Until the reply has ended. Anything but a whole 200 ends the benchmark."""
        data = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: pool\r\nAuthorization: Bearer {self._key}\r\n"
        self._whole = False
        self._ended.clear()
        self.transport.write(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        await self._ended.wait()
        if not self._whole or self._latest.startswith(b'data: {"error"'):
            sys.exit(f"error: {path} ended with {self._latest!r}")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.tokens += body.count(_TOKEN)
        self._latest = body

    def on_message_complete(self) -> None:
        self._whole = self._parser.get_status_code() == 200
        self._ended.set()


@asynccontextmanager
async def connections(port: int, key: str, count: int) -> AsyncIterator[list[Connection]]:
    connect = asyncio.get_running_loop().create_connection
    made = [(await connect(lambda: Connection(key), "127.0.0.1", port))[1] for _ in range(count)]
    try:
        yield made
    finally:
        for each in made:
            each.transport.abort()
