"""A worker's places in rings, and the way that each one's hops take."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from msgspec.structs import replace

from gpupool.host.sockets import listen
from gpupool.protocol.rings import Hop, Member, Peer, Ping, Pong, Reach, Reaches, Ring
from gpupool.protocol.timing import Timing
from gpupool.transport.dial import Refused
from gpupool.transport.gauge import Gauge
from gpupool.transport.link import Link, encode
from gpupool.transport.pieces import LinkError
from gpupool.worker.hops.dialer import dial_peer
from gpupool.worker.hops.listener import PeerFrame, accept_peers, credentials

log = logging.getLogger(__name__)

_FRESH = 3600.0  # seconds for which a measurement stands
_SHUNNED = 600.0  # seconds for which a peer that could not be reached is not dialled again
_PEERS_KEPT = 256


class Place:
    """One engine's place in one ring."""

    def __init__(self, outlet: str, leave: Callable[[], None]) -> None:
        self.outlet = outlet  # the next member's inlet
        self.leave = leave
        self._held: list[Hop] = []  # an engine sends only a few signs of life until its ring has closed
        self._way: Callable[[Hop], None] = self._held.append

    def send(self, data: bytes) -> None:
        self._way(Hop(self.outlet, data))

    def take(self, way: Callable[[Hop], None]) -> None:
        """Hops go this way from now on, beginning with those that waited for one."""
        self._way = way
        while self._held:
            way(self._held.pop(0))


class Hops:
    """A hop is lost if its connection is. The engines notice that, and get a new ring."""

    def __init__(self, timing: Timing, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `peer` or `reaches` has changed."""
        self.peer: Peer | None = None
        self.reaches = Reaches()
        self._timing = timing
        self._on_change = on_change
        self._inlets: dict[str, Callable[[bytes], None]] = {}
        self._uplink: tuple[Link[Any], Gauge, asyncio.Task[None]] | None = None
        self._listener: asyncio.Task[None] | None = None
        self._wanted = False  # a listener, even if none could be opened
        self._dialled: dict[str, tuple[Peer, float]] = {}  # by worker: where and when `reaches` found it so
        self._links: set[Link[PeerFrame]] = set()
        self._sent = self._received = 0  # bytes, on links that have ended
        self._tasks: set[asyncio.Task[None]] = set()
        self._faults: asyncio.Queue[BaseException] = asyncio.Queue()  # the first ends `run`

    @property
    def sent_bytes(self) -> int:
        """To peers. The link to the server counts what is relayed."""
        return self._sent + sum(link.sent_bytes for link in self._links)

    @property
    def received_bytes(self) -> int:
        return self._received + sum(link.received_bytes for link in self._links)

    async def run(self) -> NoReturn:
        """Owns the listener and the connections, which end with it."""
        try:
            raise await self._faults.get()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def listen(self, host: str, port: int) -> None:
        if self._wanted:
            return
        self._wanted = True
        try:
            listener = listen(host, port)
        except (OSError, UnicodeError) as error:
            log.warning(
                "Cannot listen for peers on %s:%d (%s), so hops come by way of the server, which is slower. "
                "Check peer.host and peer.port",
                host,
                port,
                error,
            )
            return
        self._listener = self._start(
            accept_peers(listener, self._inlets, self._deliver, self._timing, self._carry)
        )
        self._listener.add_done_callback(lambda _: listener.close())
        self.peer = Peer(self._address(listener, host), listener.getsockname()[1], credentials()[1])
        self._on_change()

    def stop_listening(self) -> None:
        self._wanted = False
        if self._listener:
            self._listener.cancel()
            self._listener = self.peer = None
            self._on_change()

    def link_up(self, link: Link[Any]) -> None:
        gauge = Gauge(link)
        self._uplink = link, gauge, self._start(self._watch_server(gauge))

    def link_down(self) -> None:
        if self._uplink:
            self._uplink[2].cancel()
            self._uplink = None

    def handle(self, frame: Hop | Ping | Pong) -> None:
        """A frame from the server."""
        if isinstance(frame, Hop):
            self._deliver(frame)
        elif self._uplink:
            self._uplink[1].hear(frame)

    def join(self, ring: Ring, index: int, deliver: Callable[[bytes], None]) -> Place:
        """`deliver` gets the hops from the member before."""
        after = (index + 1) % len(ring.members)
        inlet, member = ring.inlet(index), ring.members[after]

        def leave() -> None:
            if self._inlets.get(inlet) is deliver:
                del self._inlets[inlet]
            place.take(lambda hop: None)
            if self._uplink:  # else the next ring's hops would share the link with these
                self._uplink[0].drop(place.outlet)
            if dialling:
                dialling.cancel()

        place, dialling = Place(ring.inlet(after), leave), None
        self._inlets[inlet] = deliver
        if member.worker == ring.members[index].worker:
            place.take(self._deliver)
        elif member.peer is None or self._is_shunned(member):
            place.take(self._relay)
        else:
            dialling = self._start(self._go_direct(place, member, member.peer))
        return place

    async def _go_direct(self, place: Place, member: Member, peer: Peer) -> None:
        reached = False
        try:
            async with dial_peer(peer, place.outlet, self._timing) as link:
                reached, gauge = True, Gauge(link)
                place.take(lambda hop: link.send(encode(hop), hop.inlet))
                measuring = self._start(self._measure_peer(gauge, member.worker, peer))
                try:
                    await self._carry(link, lambda each: None if isinstance(each, Hop) else gauge.hear(each))
                finally:
                    measuring.cancel()
        except LinkError as error:
            place.take(self._relay)
            if not reached and not isinstance(error, Refused):
                log.info("Hops to %r go by way of the server: its peer port cannot be reached", member.name)
                log.debug("The peer port of %r: %s", member.name, error)
                self._note(member.worker, peer, None)

    async def _carry(self, link: Link[PeerFrame], handle: Callable[[PeerFrame], None]) -> None:
        self._links.add(link)
        try:
            await link.run(handle)
        finally:
            self._links.remove(link)
            self._sent += link.sent_bytes
            self._received += link.received_bytes

    def _relay(self, hop: Hop) -> None:
        if self._uplink:
            self._uplink[0].send(encode(hop), hop.inlet)

    def _deliver(self, hop: Hop) -> None:
        if deliver := self._inlets.get(hop.inlet):
            deliver(hop.data)

    async def _watch_server(self, gauge: Gauge) -> NoReturn:
        while True:
            reach = await gauge.measure()
            self.reaches = replace(self.reaches, server=reach)
            self._on_change()
            await asyncio.sleep(_FRESH)

    async def _measure_peer(self, gauge: Gauge, worker: str, peer: Peer) -> None:
        if not (self.reaches.peers.get(worker) and self._age(worker, peer) < _FRESH):
            self._note(worker, peer, await gauge.measure())

    def _is_shunned(self, member: Member) -> bool:
        return self._age(member.worker, member.peer) < _SHUNNED and not self.reaches.peers[member.worker]

    def _age(self, worker: str, peer: Peer | None) -> float:
        """Seconds since this address of a worker was measured, or found out of reach."""
        known, at = self._dialled.get(worker, (None, 0))
        return time.monotonic() - at if known and known == peer else float("inf")

    def _note(self, worker: str, peer: Peer, reach: Reach | None) -> None:
        self._dialled.pop(worker, None)
        self._dialled[worker] = peer, time.monotonic()
        if len(self._dialled) > _PEERS_KEPT:
            del self._dialled[next(iter(self._dialled))]
        peers = self.reaches.peers | {worker: reach}
        self.reaches = replace(self.reaches, peers={each: peers[each] for each in self._dialled})
        self._on_change()

    def _address(self, listener: socket.socket, host: str) -> str:
        """What peers dial. A listener on every interface gives the one by which it reaches the server."""
        everywhere = listener.getsockname()[0] in ("0.0.0.0", "::")
        return (self._uplink and everywhere and self._uplink[0].local_host) or host

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (fault := task.exception()):
                self._faults.put_nowait(fault)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task
