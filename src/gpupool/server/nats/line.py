"""One connection to NATS: it carries each subject's messages in order, and ends at the first fault."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import NoReturn, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from gpupool.protocol.timing import Timing
from gpupool.server.nats.envelopes import OVERHEAD, Sealer
from gpupool.transport.pieces import QUEUE_BYTES

T = TypeVar("T")

_SHARE_BYTES = 256 * 1024  # of a batch in one piece, if NATS takes that much
# NATS cuts off a reader that is 64 MiB behind, so a large batch goes no faster than it is read.
_WINDOW_BYTES = 4 * 2**20
_LARGE_AT_ONCE = 4
_OUTBOX_BYTES = 2 * QUEUE_BYTES
_CLOSING_SECONDS = 1.0

_encode = msgspec.msgpack.Encoder().encode


class LineLost(Exception):
    """Its text is the cause."""


class Line:
    def __init__(self, prefix: str, sealer: Sealer, timing: Timing) -> None:
        """`prefix` goes before every subject."""
        self._prefix = prefix
        self._sealer = sealer
        self._timing = timing
        self._client = Client()
        self._complaint = "it closed the connection"
        self._closed = asyncio.Event()
        self._subscriptions: dict[str, Subscription] = {}
        self._in_doubt: set[str] = set()  # subjects that may have gained or lost their listeners
        self._outbox: dict[str, list[msgspec.Raw]] = {}  # by subject
        self._room = _OUTBOX_BYTES
        self._busy: set[str] = set()  # subjects that have a large batch under way
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._stirred = asyncio.Event()

    async def connect(self, url: str) -> None:
        """Raises `LineLost`. The library is not left to reconnect: after some errors it never would."""

        async def note(error: Exception) -> None:
            self._complaint = _cause(error)

        async def closed() -> None:
            self._closed.set()

        parts = urlsplit(url)  # the library would send its credentials still percent-encoded
        user, password = (part and unquote(part) for part in (parts.username, parts.password))
        connecting = self._client.connect(
            url,
            note,
            closed_cb=closed,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            name="gpupool",
            inbox_prefix=f"{self._prefix}inbox",
            no_echo=True,
            user=user,
            password=password,
            token=user if password is None else None,
        )
        try:
            await _call(connecting)
        except LineLost as lost:
            cause = self._complaint if isinstance(lost.__cause__, errors.NoServersError) else str(lost)
            await self.close()
            raise LineLost(cause) from None

    async def close(self) -> None:
        with suppress(LineLost, TimeoutError):  # a frozen server takes no last bytes
            async with asyncio.timeout(_CLOSING_SECONDS):
                await _call(self._client.close())

    def post(self, subject: str, message: bytes) -> None:
        """With the outbox full it is lost."""
        if len(message) <= self._room:
            self._room -= len(message)
            self._outbox.setdefault(subject, []).append(msgspec.Raw(message))
            self._stirred.set()

    def reconsider(self, subject: str) -> None:
        self._in_doubt.add(subject)
        self._stirred.set()

    async def run(self, wanted: Collection[str], receive: Callable[[str, bytes], None]) -> NoReturn:
        """`wanted` always holds the subjects to listen to. It ends only by raising, usually `LineLost`."""
        self._in_doubt.update(wanted)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watch(group))
                group.create_task(self._until_closed())
                while True:
                    self._stirred.clear()
                    while self._in_doubt:
                        subject = self._in_doubt.pop()
                        await self._listen(subject, subject in wanted, receive)
                    await self._send_all(group)
                    await self._stirred.wait()
        except* LineLost as lost:
            cause = lost.exceptions[0]
        raise cause

    async def _listen(self, subject: str, wanted: bool, receive: Callable[[str, bytes], None]) -> None:
        async def hear(piece: Msg) -> None:
            receive(subject, piece.data)
            if piece.reply:
                await piece.respond(b"")

        if wanted and subject not in self._subscriptions:
            self._subscriptions[subject] = await _call(
                self._client.subscribe(self._prefix + subject, cb=hear)
            )
        elif not wanted and subject in self._subscriptions:
            await _call(self._subscriptions.pop(subject).unsubscribe())

    async def _send_all(self, group: asyncio.TaskGroup) -> None:
        """All that waits for one subject travels as one batch."""
        share = min(_SHARE_BYTES, self._client.max_payload - OVERHEAD)
        for subject in [each for each in self._outbox if each not in self._busy]:
            messages = self._outbox.pop(subject)
            batch, size = _encode(messages), sum(map(len, messages))
            if len(batch) > share:
                self._busy.add(subject)
                group.create_task(self._send_large(subject, batch, share, size))
            else:
                self._room += size
                (piece,) = self._sealer.pieces(subject, batch, share)
                await _call(self._client.publish(self._prefix + subject, piece))

    async def _send_large(self, subject: str, batch: bytes, share: int, size: int) -> None:
        """Beside the other subjects' messages. If its reader is gone, the rest is not sent."""
        address, window, total = self._prefix + subject, _WINDOW_BYTES // share, -(-len(batch) // share)

        async def is_read(piece: bytes) -> bool:
            with suppress(errors.NoRespondersError, errors.TimeoutError):
                return bool(await self._client.request(address, piece, self._timing.silence))
            return False

        async with self._large:
            for count, piece in enumerate(self._sealer.pieces(subject, batch, share), 1):
                if count % window and count < total:
                    await _call(self._client.publish(address, piece))
                elif not await _call(is_read(piece)):
                    break
        self._room += size
        self._busy.remove(subject)
        self._stirred.set()

    async def _until_closed(self) -> NoReturn:
        await self._closed.wait()
        raise LineLost(self._complaint)

    async def _ping(self) -> None:
        await _call(self._client.flush(2**31))  # `_watch` keeps the time

    async def _watch(self, group: asyncio.TaskGroup) -> NoReturn:
        """It notices silence sooner than dispatch does, which would otherwise blame the workers for it."""
        seconds = self._timing.silence / 2
        while True:
            pong = group.create_task(self._ping())
            for _ in range(self._timing.beats(seconds)):
                await asyncio.sleep(self._timing.beat)
                if pong.done():
                    break
            else:
                raise LineLost(f"it did not answer for {seconds:g} s")


async def _call(work: Awaitable[T]) -> T:
    """Any call of the library's, some of which swallow a cancellation."""
    task = asyncio.current_task()
    assert task
    cancels = task.cancelling()
    try:
        result = await work
    except (errors.Error, OSError, UnicodeError) as error:
        raise LineLost(_cause(error)) from error
    if task.cancelling() > cancels:
        raise asyncio.CancelledError
    return result


def _cause(error: BaseException) -> str:
    return str(error).removeprefix("nats: ").strip("'") or "it did not answer"
