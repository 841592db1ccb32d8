"""The server's end of one worker's link: it carries frames to and from the bus, and decides nothing."""

import asyncio
import time
import uuid
from collections import defaultdict
from typing import NoReturn

import msgspec

from gpupool.protocol.events import Event
from gpupool.protocol.frames import (
    Assign,
    AttemptId,
    Credit,
    Events,
    Release,
    Standing,
    Status,
    Submit,
    ToServer,
)
from gpupool.protocol.rings import Hop, Ping
from gpupool.protocol.timing import Timing
from gpupool.server.bus import DEPARTED, POOL, UNSENDABLE, Bus, BusMessage, Departed, Order, Presence, Report
from gpupool.server.relay import Relay
from gpupool.transport.gauge import answer
from gpupool.transport.link import Link, Socket, encode

_FRAMES: msgspec.msgpack.Decoder[ToServer] = msgspec.msgpack.Decoder(ToServer)


class Gateway:
    def __init__(self, worker: str, guest: bool, socket: Socket, bus: Bus, timing: Timing) -> None:
        self._worker = worker
        self._guest = guest
        self._link = Link(socket, _FRAMES, timing)
        self._bus = bus
        self._relay = Relay(worker, bus)
        self._timing = timing
        self._subject = f"link.{uuid.uuid4().hex}"
        self._since = time.time()
        self._status: Status | None = None
        self._owners: dict[AttemptId, str] = {}  # a worker is heard only about what it was given

    async def run(self) -> None:
        """Serve the link until it fails with `LinkError`."""
        await self._link.greet(ours="server", theirs="worker")
        async with (
            self._bus.subscribe(self._subject, self._to_worker),
            self._bus.subscribe(self._relay.subject, self._hop_to_worker),
            self._bus.subscribe(DEPARTED, self._release_orphans),
        ):
            announcing = asyncio.create_task(self._keep_announcing())
            try:
                await self._link.run(self._from_worker)
            finally:
                announcing.cancel()
                self._announce(online=False)

    async def _keep_announcing(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._timing.beat)
            self._announce()

    def _announce(self, online: bool = True) -> None:
        if self._status is not None:
            presence = Presence(self._worker, self._subject, self._since, self._status, online, self._guest)
            self._bus.publish(POOL, presence)

    def _to_worker(self, order: BusMessage) -> None:
        assert isinstance(order, Order)
        frame = order.frame
        if isinstance(frame, Submit | Credit | Release):
            self._owners[frame.attempt] = order.reply_to
        if isinstance(frame, Assign):
            for inlet in self._relay.follow(frame.rings):
                self._link.drop(inlet)
            self._link.send(encode(frame), lane="assign")  # it can be large
        elif isinstance(frame, Credit) and self._link.is_sending(frame.attempt):
            # It would overtake a large `Submit`, which the worker's "unknown" would then have sent twice.
            self._from_worker(Standing(frame.attempt, "held"))
        elif not isinstance(frame, Submit):
            self._link.send(encode(frame))
        elif not self._link.is_sending(frame.attempt):  # else it repeats one that is still on its way
            try:
                self._link.send(encode(frame), lane=frame.attempt)
            except (UnicodeEncodeError, OverflowError):
                self._from_worker(Events([Event(*frame.attempt, 0, UNSENDABLE)]))

    def _release_orphans(self, news: BusMessage) -> None:
        """The worker would otherwise keep their seats for as long as it waits for a slow client."""
        assert isinstance(news, Departed)
        for attempt, owner in self._owners.items():
            if owner == news.replica:
                self._link.send(encode(Release(attempt)))

    def _hop_to_worker(self, hop: BusMessage) -> None:
        assert isinstance(hop, Hop)
        self._link.send(encode(hop), lane=hop.inlet)

    def _from_worker(self, frame: ToServer) -> None:
        match frame:
            case Hop():
                self._relay.pass_on(frame)
            case Ping():
                answer(self._link, frame)
            case Events():
                shares = defaultdict(list)
                for event in frame.events:
                    if owner := self._owners.get((event.task, event.attempt)):
                        shares[owner].append(event)
                for owner, events in shares.items():
                    self._bus.publish(owner, Report(self._subject, Events(events)))
            case Standing():
                if owner := self._owners.get(frame.attempt):
                    self._bus.publish(owner, Report(self._subject, frame))
                    if frame.state == "ended":
                        del self._owners[frame.attempt]
            case Status():
                self._status = frame
                self._announce()
