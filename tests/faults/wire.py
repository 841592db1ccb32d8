"""A relay that stays broken until it is mended, and that balances among the ports that answer."""

import asyncio
from contextlib import asynccontextmanager, suppress

from tests.transport.relay import Relay


class Wire(Relay):
    def __init__(self, ports):
        super().__init__(None, None)
        self.ports, self.trouble = list(ports), None

    @property
    def reached(self):
        """The ports to which it has a connection open."""
        return {each.get_extra_info("peername")[1] for each in self.writers[1::2]}

    async def accept(self, reader, writer):
        far = await self._connect()
        if far is None or self.trouble == "cut":
            for each in (writer, *(far or ())[1:]):
                each.transport.abort()
            return
        pair = writer, far[1]
        self.writers += pair
        if self.trouble:
            self.swallow()
        await asyncio.gather(self.copy(reader, far[1]), self.copy(far[0], writer))
        for each in pair:
            each.close()
            self.writers.remove(each)

    async def copy(self, reader, writer):
        with suppress(OSError):
            await super().copy(reader, writer)
        if writer not in self.swallowed:
            writer.close()

    def strike(self, trouble):
        self.trouble = trouble
        {"cut": self.cut, "swallow": self.swallow}[trouble]()

    def mend(self):
        """A connection that has lost bytes cannot go on."""
        self.cut()
        self.trouble = None

    async def _connect(self):
        for _ in range(len(self.ports)):
            self.ports.append(port := self.ports.pop(0))
            with suppress(OSError):
                return await asyncio.open_connection("127.0.0.1", port)
        return None


@asynccontextmanager
async def wire_to(*ports):
    wire = Wire(ports)
    async with await asyncio.start_server(wire.accept, "127.0.0.1") as listener:
        wire.port = listener.sockets[0].getsockname()[1]
        try:
            yield wire
        finally:
            wire.cut()
