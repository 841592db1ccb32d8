"""The bus of a server that has replicas: the local bus within it, and NATS between them."""

import asyncio
import hmac
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn
from urllib.parse import urlsplit

import msgspec

from gpupool.config import ConfigError
from gpupool.protocol.events import Event
from gpupool.protocol.frames import Events, Submit
from gpupool.protocol.timing import Timing
from gpupool.server.bus import PRIVATE, UNSENDABLE, BusMessage, Handler, LocalBus, Order, Report
from gpupool.server.nats.envelopes import Opener, Sealer
from gpupool.server.nats.line import Line, LineLost

log = logging.getLogger(__name__)

_FORM = "Give --nats-url as nats://USER:PASSWORD@HOST:4222, or several with commas between"
_LAST_WORDS = 0.05  # seconds in which the others are told of the links that have just closed

_encode = msgspec.msgpack.Encoder().encode
_BATCH = msgspec.msgpack.Decoder(list[msgspec.Raw])
_MESSAGE: msgspec.msgpack.Decoder[BusMessage] = msgspec.msgpack.Decoder(BusMessage)


@asynccontextmanager
async def open_nats(url: str, key: bytes, timing: Timing) -> AsyncIterator["NatsBus"]:
    """Buses with the same `key` hear each other. Raises `ConfigError` if NATS cannot be reached at first."""
    bus = NatsBus(_checked(url), key, timing)
    async with bus.running():
        yield bus


class NatsBus:
    """Implements `Bus`. What it publishes reaches its own handlers even while NATS is away."""

    def __init__(self, urls: list[str], key: bytes, timing: Timing) -> None:
        self._urls = urls
        self._key = key
        self._timing = timing
        self._prefix = f"gpupool.{hmac.new(key, b'subjects', 'sha256').hexdigest()[:16]}."
        self._sealer = Sealer(key)
        self._local = LocalBus()
        self._listeners: Counter[str] = Counter()  # these two go by subject
        self._openers: dict[str, Opener] = {}
        self._line: Line | None = None
        self._misread = False

    @property
    def connected(self) -> bool:
        return self._line is not None

    def publish(self, subject: str, message: BusMessage) -> None:
        if subject in self._listeners:
            self._local.publish(subject, message)
            if subject.startswith(PRIVATE):
                return
        if self._line:
            try:
                self._line.post(subject, _encode(message))
            except (UnicodeEncodeError, OverflowError):
                if not (isinstance(message, Order) and isinstance(message.frame, Submit)):
                    raise
                refusal = Events([Event(*message.frame.attempt, 0, UNSENDABLE)])  # as its link would answer
                self._local.publish(message.reply_to, Report(subject, refusal))

    @asynccontextmanager
    async def subscribe(self, subject: str, handler: Handler) -> AsyncIterator[None]:
        self._count(subject, 1)
        try:
            async with self._local.subscribe(subject, handler):
                yield
        finally:
            self._count(subject, -1)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            self._line = await self._connect()
        except LineLost as cause:
            raise ConfigError(f"Cannot use NATS at {cause}. Put that right, or change --nats-url") from None
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(chore) for chore in (self._stay_connected(), self._keep_forgetting())]
            yield
            await asyncio.sleep(_LAST_WORDS)
            for task in tasks:
                task.cancel()

    async def _connect(self) -> Line:
        causes = []
        for url in self._urls:
            line = Line(self._prefix, self._sealer, self._timing)
            try:
                await line.connect(url)
            except LineLost as cause:
                causes.append(f"{urlsplit(url).netloc.rpartition('@')[2]}: {cause}")
            else:
                return line
        raise LineLost("; ".join(causes))

    async def _stay_connected(self) -> NoReturn:
        while True:
            line = self._line
            assert line
            try:
                await line.run(self._listeners, self._receive)
            except LineLost as cause:
                log.warning("NATS is away (%s), so this replica serves from its own workers only", cause)
            finally:
                self._line = None
                await line.close()
            while self._line is None:
                await asyncio.sleep(self._timing.beat / 2)
                with suppress(LineLost):
                    self._line = await self._connect()
            log.info("NATS is back")

    async def _keep_forgetting(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._timing.silence)
            for opener in self._openers.values():
                opener.sweep()

    def _count(self, subject: str, more: int) -> None:
        self._listeners[subject] += more
        if not self._listeners[subject]:
            del self._listeners[subject], self._openers[subject]
        elif subject not in self._openers:
            self._openers[subject] = Opener(self._key, subject)
        if self._line:
            self._line.reconsider(subject)

    def _receive(self, subject: str, piece: bytes) -> None:
        if (opener := self._openers.get(subject)) and (batch := opener.feed(piece)):
            for message in _BATCH.decode(batch):
                try:
                    self._local.publish(subject, _MESSAGE.decode(message))
                except msgspec.DecodeError as error:
                    if not self._misread:
                        log.warning("A replica's message is unreadable (%s). Run one release on all", error)
                    self._misread = True


def _checked(text: str) -> list[str]:
    urls = [each.strip() for each in text.split(",")]
    with suppress(ValueError):
        parts = [urlsplit(each) for each in urls]
        if all(each.scheme in ("nats", "tls") and each.hostname and each.port != 0 for each in parts):
            return urls
    raise ConfigError(f"The URL of NATS cannot be read. {_FORM}")  # not repeated: it may hold a password
