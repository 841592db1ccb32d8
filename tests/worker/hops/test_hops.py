"""Hops reach the next member, straight or through real gateways, and nobody else gets in."""

import asyncio
import socket
from contextlib import AsyncExitStack, suppress

import msgspec
import pytest
from msgspec.structs import replace
from websockets.asyncio.server import serve

from gpupool.protocol.assignments import Assignment
from gpupool.protocol.frames import Assign, Status, ToWorker
from gpupool.protocol.rings import HOP_BYTES, BlockRange, Hop, Member, Part, Ring
from gpupool.protocol.timing import Timing
from gpupool.server.bus import POOL, LocalBus, Order
from gpupool.server.gateway import Gateway
from gpupool.transport.dial import Refused, Remote, WebSocket, dial
from gpupool.transport.link import Link, encode
from gpupool.transport.pieces import LinkError
from gpupool.worker.hops import Hops
from tests.server.rig import until
from tests.transport.relay import relay_to

TIMING = Timing()
HOPS = [bytes([n]) * size for n, size in enumerate([1, HOP_BYTES] * 5)]


class Net:
    """Gateways on one bus, and workers that are only their `Hops`."""

    def __init__(self, stack):
        self.stack, self.bus, self.tasks = stack, LocalBus(), []
        self.workers, self.links, self.subjects, self.assigned = {}, {}, {}, {}
        self.got, self.gateways = {}, {}

    async def gateway(self, connection):
        name = connection.request.headers["Authorization"].split()[1]
        self.gateways[name] = Gateway(name, False, WebSocket(connection), self.bus, TIMING)
        with suppress(LinkError):
            await self.gateways[name].run()

    async def add(self, name, listening=True, url=None):
        hops = self.workers[name] = Hops(TIMING, lambda: None)
        connection = await self.stack.enter_async_context(dial(Remote(url or self.url), "/", name))
        link = self.links[name] = Link(connection, msgspec.msgpack.Decoder(ToWorker), TIMING)
        await link.greet("worker", "server")

        def handle(frame):
            self.assigned.update({name: frame}) if isinstance(frame, Assign) else hops.handle(frame)

        self.tasks += [asyncio.create_task(hops.run()), asyncio.create_task(link.run(handle))]
        link.send(encode(Status(name, "here", ())))
        hops.link_up(link)
        if listening:
            hops.listen(link.local_host, 0)
        await until(lambda: name in self.subjects)
        return hops

    async def ring(self, *names, **peers):
        part = Part(BlockRange(0, 1), 2, 16, "weights")
        members = [
            Member(name, name, False, part, peers.get(name, self.workers[name].peer)) for name in names
        ]
        ring = Ring(1, tuple(members), b"secret")
        for name in names:
            self.bus.publish(self.subjects[name], Order("", Assign("id", (Assignment("m", ring=ring),))))
        await until(lambda: set(names) <= set(self.assigned))
        return ring

    def join(self, ring, index):
        return self.workers[ring.members[index].worker].join(
            ring, index, self.got.setdefault(index, []).append
        )

    async def carries(self, place, index, hops=HOPS):
        before = len(self.got[index])
        for hop in hops:
            place.send(hop)
        await until(lambda: len(self.got[index]) == before + len(hops))
        return self.got[index][before:] == hops


@pytest.fixture
async def net():
    async with AsyncExitStack() as stack:
        net = Net(stack)
        server = await stack.enter_async_context(serve(net.gateway, "127.0.0.1", 0, compression=None))
        net.port = server.sockets[0].getsockname()[1]
        net.url = f"http://127.0.0.1:{net.port}"
        await stack.enter_async_context(
            net.bus.subscribe(POOL, lambda presence: net.subjects.update({presence.worker: presence.link}))
        )
        yield net
        for task in net.tasks:
            assert task.cancel() or isinstance(task.exception(), LinkError)
        await asyncio.gather(*net.tasks, return_exceptions=True)


async def test_hops_go_straight_to_a_listener_and_by_relay_to_a_worker_with_none(net):
    a, b = await net.add("a", listening=False), await net.add("b")
    ring = await net.ring("a", "b")
    first, second = net.join(ring, 0), net.join(ring, 1)
    assert await net.carries(first, 1)
    assert await net.carries(second, 0)
    await until(lambda: a.reaches.server and a.reaches.peers.get("b"))
    assert a.sent_bytes > sum(map(len, HOPS))
    assert b.reaches.peers == {}


async def test_a_member_that_joins_late_is_still_reached_directly(net):
    a, _ = await net.add("a"), await net.add("b")
    ring = await net.ring("a", "b")
    first = net.join(ring, 0)
    first.send(b"early")
    with pytest.raises(Refused):  # by now the first has been turned away too
        await dial_as(ring.members[1].peer, ring.inlet(1))
    net.join(ring, 1)
    await until(lambda: net.got[1] == [b"early"] and a.reaches.peers.get("b"))


@pytest.mark.parametrize("fault", ["pin", "port", "host"])
async def test_a_peer_that_is_not_there_is_reached_by_relay(net, fault):
    a, b = await net.add("a", listening=False), await net.add("b")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        wrong = {"pin": "another", "port": closed.getsockname()[1], "host": "no host/"}
        ring = await net.ring("a", "b", b=replace(b.peer, **{fault: wrong[fault]}))
        first, _ = net.join(ring, 0), net.join(ring, 1)
        assert await net.carries(first, 1)
    assert (a.reaches.peers, a.sent_bytes) == ({"b": None}, 0)


async def test_a_direct_connection_that_closes_gives_way_to_the_relay(net):
    _, b = await net.add("a"), await net.add("b")
    ring = await net.ring("a", "b")
    first, _ = net.join(ring, 0), net.join(ring, 1)
    assert await net.carries(first, 1)
    peer = b.peer
    b.stop_listening()
    await until(lambda: first.send(b"again") or b"again" in net.got[1])
    with pytest.raises(LinkError, match="nothing listens"):
        await dial_as(peer, ring.inlet(1))
    assert b.peer is None


async def test_two_places_on_one_worker_need_no_socket_and_one_that_is_left_gets_nothing(net):
    a = await net.add("a")
    ring = await net.ring("a", "a")
    first, second = net.join(ring, 0), net.join(ring, 1)
    assert await net.carries(first, 1)
    second.leave()
    first.send(b"late")
    second.send(b"late")
    assert (net.got, a.sent_bytes) == ({0: [], 1: HOPS}, 0)


@pytest.mark.parametrize("leg", ["up", "down"])
async def test_an_ended_rings_hops_take_no_more_of_a_link(net, leg):
    a, _ = await net.add("a", listening=False), await net.add("b", listening=False)
    ring = await net.ring("a", "b")
    first, _ = net.join(ring, 0), net.join(ring, 1)
    await until(lambda: a.reaches.server)
    # Nothing is awaited in between, so all the hops are still queued when the ring ends.
    if leg == "up":
        for hop in HOPS:
            first.send(hop)
        first.leave()
        net.links["a"].send(encode(Hop(ring.inlet(1), b"last")), ring.inlet(1))
    else:
        gateway = net.gateways["b"]
        for hop in HOPS:
            gateway._hop_to_worker(Hop(ring.inlet(1), hop))
        gateway._to_worker(Order("", Assign("next", ())))
        gateway._hop_to_worker(Hop(ring.inlet(1), b"last"))
    await until(lambda: b"last" in net.got[1])
    assert net.got[1] == [b"last"]


async def dial_as(peer, credential):
    async with dial(Remote(f"https://{peer.host}:{peer.port}", peer.pin), "/hops", credential):
        pass


async def test_the_listener_opens_only_to_the_name_of_its_own_inlet(net):
    await net.add("a"), await net.add("b")
    ring = await net.ring("a", "b")
    place, peer = net.join(ring, 1), ring.members[1].peer
    for credential in (
        "x",
        ring.inlet(0),
        replace(ring, epoch=2).inlet(1),
        replace(ring, secret=b"").inlet(1),
    ):
        with pytest.raises(Refused):
            await dial_as(peer, credential)
    await dial_as(peer, ring.inlet(1))
    place.leave()
    with pytest.raises(Refused):
        await dial_as(peer, ring.inlet(1))


async def test_the_server_relays_only_from_the_member_before(net):
    for name in "abcd":
        await net.add(name, listening=False)
    ring = await net.ring("a", "b", "c")
    first, _ = net.join(ring, 0), net.join(ring, 1)
    for name in "cd":
        await until(lambda name=name: net.workers[name].reaches.server)
        heard = net.links[name].received_bytes
        net.links[name].send(encode(Hop(ring.inlet(1), b"forged")))
        net.workers[name].link_down()
        net.workers[name].link_up(net.links[name])  # the answer to its ping shows that the hop has been read
        await until(lambda name=name, heard=heard: net.links[name].received_bytes > heard + 1000)
    assert await net.carries(first, 1, [b"real"])
    assert net.got[1] == [b"real"]


async def test_a_port_in_use_means_relay(net, caplog):
    a, b = await net.add("a"), await net.add("b", listening=False)
    b.listen(a.peer.host, a.peer.port)
    assert b.peer is None
    assert "peer.port" in caplog.text


async def test_a_slow_link_is_measured_as_slow(net):
    proxy = await net.stack.enter_async_context(relay_to(net.port, rate=100_000))
    hops = await net.add("a", url=proxy.url)
    await until(lambda: hops.reaches.server)
    assert max(hops.reaches.server.up, hops.reaches.server.down) < 400_000
