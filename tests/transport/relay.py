"""A TCP proxy on loopback that can be slow, cut its connections, or swallow their traffic without closing."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

_CHUNK = 32 * 1024


class Relay:
    def __init__(self, port, rate):
        self.port, self.rate = port, rate
        self.writers, self.swallowed = [], []
        self.carried = 0  # bytes, both ways

    async def accept(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port, limit=_CHUNK)
        self.writers += writer, far_writer
        await asyncio.gather(self.copy(reader, far_writer), self.copy(far_reader, writer))

    async def copy(self, reader, writer):
        # Loopback's buffers would otherwise grow to hold megabytes.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * _CHUNK)
        with suppress(OSError):
            while data := await reader.read(_CHUNK):
                if self.rate:
                    await asyncio.sleep(len(data) / self.rate)
                if writer not in self.swallowed:
                    writer.write(data)
                    self.carried += len(data)

    def swallow(self):
        self.swallowed = list(self.writers)

    def cut(self):
        for writer in self.writers:
            writer.transport.abort()


@asynccontextmanager
async def relay_to(port, rate=None):
    """`rate` is in bytes a second, each way."""
    relay = Relay(port, rate)
    async with await asyncio.start_server(relay.accept, "127.0.0.1", limit=_CHUNK) as listener:
        relay.listener = listener
        relay.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield relay
        relay.cut()
