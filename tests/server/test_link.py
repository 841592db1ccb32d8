"""The link's endpoint and the worker's end of it, over real sockets."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed, InvalidStatus

from gpupool.protocol.frames import LINK_PATH, PROTOCOL_VERSION, Hello
from gpupool.transport.link import VersionMismatch, encode
from gpupool.transport.pieces import PIECE_BYTES
from tests.server.rig import KEY, pool, server, stalled, task, until

WHOLE = b"\x01\0\0\0\0"  # the header of a message that is one piece


def dial(rig, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return connect(f"ws://127.0.0.1:{rig.port}{LINK_PATH}", additional_headers=headers, proxy=None)


async def closed(connection):
    async with asyncio.timeout(5):  # sooner than silence would close it
        with suppress(ConnectionClosed):
            while True:
                await connection.recv()


class Relay:
    """A TCP proxy that can swallow its present connections' traffic without closing them."""

    def __init__(self, port):
        self.port = port
        self.writers, self.swallowed = [], []

    async def accept(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers += writer, far_writer
        await asyncio.gather(self.copy(reader, far_writer), self.copy(far_reader, writer))

    async def copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self.swallowed:
                    writer.write(data)

    def swallow(self):
        self.swallowed = list(self.writers)

    def cut(self):
        for writer in self.writers:
            writer.transport.abort()


@asynccontextmanager
async def relay_to(port):
    relay = Relay(port)
    async with await asyncio.start_server(relay.accept, "127.0.0.1") as listener:
        relay.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield relay
        relay.cut()


async def test_only_a_workers_token_opens_the_link_and_it_opens_nothing_else(tmp_path):
    async with server(tmp_path) as rig:
        token = rig.credentials.enrol("w")
        for wrong in (None, "wrong", KEY, token[:-1]):
            with pytest.raises(InvalidStatus) as refusal:
                await dial(rig, wrong)
            assert refusal.value.response.status_code == 403
        async with dial(rig, token) as connection:
            assert await connection.recv() == encode(Hello(PROTOCOL_VERSION))
            assert "Sec-WebSocket-Extensions" not in connection.response.headers  # though the client offered
        reply = await rig.http.get("/api/v1/workers", headers={"Authorization": f"Bearer {token}"})
        assert reply.status_code == 401


async def test_a_malformed_frame_costs_only_its_sender_the_link(tmp_path, caplog):
    hello = encode(Hello(PROTOCOL_VERSION))
    async with pool(tmp_path) as rig:
        neighbour = await rig.begin(stalled())
        for messages in (
            [b"no hello"],
            [encode(Hello(PROTOCOL_VERSION + 1))],
            [hello, "text"],
            [hello, b""],
            [hello, WHOLE + b"\xc1"],
            [hello, WHOLE + encode({"type": "events", "events": [1]})],
            [hello, WHOLE + b"\x81\xa1x" + b"\x91" * 60_000],
            [hello, WHOLE + bytes(PIECE_BYTES)],
        ):
            async with dial(rig, rig.credentials.enrol("bad")) as connection:
                for message in messages:
                    await connection.send(message)
                await closed(connection)
        assert not neighbour.done()
        neighbour.cancel()
        assert await rig.outcome(task(tokens=2)) == ([0, 1], None)
        assert "Upgrade gpupool on the server" in caplog.text
        assert "Traceback" not in caplog.text


async def test_a_worker_stops_at_another_protocol_version_and_names_the_side(tmp_path):
    async def newer_server(connection):
        await connection.send(encode(Hello(PROTOCOL_VERSION + 1)))
        await connection.wait_closed()

    async with server(tmp_path) as rig, serve(newer_server, "127.0.0.1") as newer:
        worker = rig.make_worker(url=f"http://127.0.0.1:{newer.sockets[0].getsockname()[1]}")
        with pytest.RaisesGroup(pytest.RaisesExc(VersionMismatch, match="Upgrade gpupool on the worker")):
            async with worker.running():
                await asyncio.sleep(30)


@pytest.mark.parametrize("fault", [Relay.cut, Relay.swallow])
async def test_a_lost_link_fails_its_tasks_and_comes_back_with_the_model_still_loaded(tmp_path, fault):
    async with server(tmp_path, silence=0.5) as rig, relay_to(rig.port) as relay:
        await rig.add_worker(url=relay.url)
        first_link = rig.offers("one")[0].worker.link
        outcome = await rig.begin(stalled())
        fault(relay)
        assert (await outcome)[1].code == "unavailable"
        await until(lambda: rig.journal("cancelled") and rig.offers("one")[0].worker.link != first_link)
        assert await rig.outcome(task(tokens=2)) == ([0, 1], None)
        assert len(rig.journal("loading")) == 1


async def test_proxy_variables_do_not_capture_the_link(tmp_path, monkeypatch):
    async with server(tmp_path) as rig, relay_to(rig.port) as proxy:
        for name in ("http_proxy", "https_proxy", "ws_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        await rig.add_worker()
        assert not proxy.writers
