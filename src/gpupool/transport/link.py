"""A link: typed frames, multiplexed over one connection that is watched for silence."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Generic, NoReturn, Protocol, TypeVar

import msgspec

from gpupool.protocol.frames import PROTOCOL_VERSION, Hello
from gpupool.protocol.timing import Timing
from gpupool.transport.pieces import CONTROL, Assembler, LinkError, Outbox

Frame = TypeVar("Frame")

encode = msgspec.msgpack.Encoder().encode
_HELLO = msgspec.msgpack.Decoder(Hello)
_SIGN_OF_LIFE = b""  # no frame encodes to this
# A piece that has already arrived is read without a wait. Hundreds of links that each read all their backlog
# would keep the event loop from sending a sign of life.
_PIECES_A_TURN = 16


class Socket(Protocol):
    """A connection that keeps the bounds of its messages. Both methods raise `LinkError`."""

    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes: ...


class VersionMismatch(LinkError):
    def __init__(self, ours: str, theirs: str, version: int) -> None:
        older = theirs if version < PROTOCOL_VERSION else ours
        super().__init__(
            f"The {theirs} speaks link protocol {version} and the {ours} speaks {PROTOCOL_VERSION}. "
            f"Upgrade gpupool on the {older}{', with `gpupool update`' * (older == 'worker')}."
        )


def decode(decoder: msgspec.msgpack.Decoder[Frame], message: bytes) -> Frame:
    try:
        return decoder.decode(message)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise LinkError("a frame is malformed") from error


async def greet(socket: Socket, ours: str, theirs: str, seconds: float) -> None:
    """Exchange versions. `ours` and `theirs` name the two sides, for the message if they differ."""
    await socket.send(encode(Hello(PROTOCOL_VERSION)))
    await hear_hello(socket, ours, theirs, seconds)


async def hear_hello(socket: Socket, ours: str, theirs: str, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            hello = decode(_HELLO, await socket.receive())
    except TimeoutError:
        raise LinkError(f"the {theirs} did not say hello") from None
    if hello.version != PROTOCOL_VERSION:
        raise VersionMismatch(ours, theirs, hello.version)


class Link(Generic[Frame]):
    def __init__(self, socket: Socket, decoder: msgspec.msgpack.Decoder[Frame], timing: Timing) -> None:
        self.local_host: str = getattr(socket, "local_host", "")  # of a link that this side dialled
        self._socket = socket
        self._decoder = decoder
        self._timing = timing
        self._outbox = Outbox()
        self._has_mail = asyncio.Event()
        self._silent_beats = 0
        self.sent_bytes = self.received_bytes = 0

    async def greet(self, ours: str, theirs: str) -> None:
        await greet(self._socket, ours, theirs, self._timing.silence)

    def send(self, frame: bytes, lane: Hashable = CONTROL) -> None:
        """Queue an encoded frame. With the queue full it is lost, as it might be on the bus."""
        if self._outbox.put(frame, lane):
            self._has_mail.set()

    def is_sending(self, lane: Hashable) -> bool:
        return self._outbox.holds(lane)

    def drop(self, lane: Hashable) -> None:
        self._outbox.drop(lane)

    async def run(self, handle: Callable[[Frame], None]) -> NoReturn:
        """Send what is queued and handle what arrives. It ends only by raising, usually `LinkError`."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._read(handle))
                group.create_task(self._write())
                group.create_task(self._watch())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        raise AssertionError("none of the three returns")

    async def _read(self, handle: Callable[[Frame], None]) -> NoReturn:
        assembler = Assembler()
        while True:
            for _ in range(_PIECES_A_TURN):
                piece = await self._socket.receive()
                self.received_bytes += len(piece)
                message = assembler.feed(piece)
                self._silent_beats = 0
                if message:
                    handle(decode(self._decoder, message))
            await asyncio.sleep(0)

    async def _write(self) -> NoReturn:
        while True:
            await self._has_mail.wait()
            while (piece := self._outbox.take()) is not None:
                await self._socket.send(piece)
                self.sent_bytes += len(piece)
            self._has_mail.clear()

    async def _watch(self) -> NoReturn:
        """Any piece proves the peer alive. A WebSocket's own ping would time out behind a long upload."""
        while self._silent_beats < self._timing.beats(self._timing.silence):
            await asyncio.sleep(self._timing.beat)
            self._silent_beats += 1
            if not self.is_sending(CONTROL):
                self.send(_SIGN_OF_LIFE)
        raise LinkError(f"nothing arrived for {self._timing.silence:g} s")
