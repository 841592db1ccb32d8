"""The link's endpoint and the worker's end of it, over real sockets."""

import asyncio
from contextlib import suppress
from itertools import pairwise

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed, InvalidStatus

from gpupool.protocol.frames import LINK_PATH, PROTOCOL_VERSION, Hello, Status
from gpupool.transport.link import VersionMismatch, encode
from gpupool.transport.pieces import PIECE_BYTES
from tests.server.rig import pool, server, stalled, task
from tests.transport.relay import Relay, relay_to

WHOLE = b"\x01\0\0\0\0"  # the header of a message that is one piece


def dial(rig, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return connect(f"ws://127.0.0.1:{rig.port}{LINK_PATH}", additional_headers=headers, proxy=None)


async def closed(connection):
    async with asyncio.timeout(5):  # sooner than silence would close it
        with suppress(ConnectionClosed):
            while True:
                await connection.recv()


async def test_only_a_workers_token_opens_the_link_and_it_opens_nothing_else(tmp_path):
    async with server(tmp_path) as rig:
        token = rig.server.enrolment.trust("w")
        for wrong in (None, "wrong", rig.key, token[:-1]):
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
            [hello, WHOLE + encode(Status("long" * 1000, "here", ()))],
        ):
            async with dial(rig, rig.server.enrolment.trust("bad")) as connection:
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
async def test_a_lost_link_comes_back_with_the_model_still_loaded_and_the_stream_goes_on(tmp_path, fault):
    async with server(tmp_path, silence=0.5) as rig, relay_to(rig.port) as relay:
        await rig.add_worker(url=relay.url)
        tokens = []
        async with rig.run(task(tokens=600)) as stream:  # more than a worker may send ahead
            async for output in stream:
                if not tokens:
                    fault(relay)
                tokens += [delta.tokens[0] for delta in output.deltas]
        assert (tokens, stream.recoveries) == (list(range(600)), 1)
        assert len(rig.journal("loading")) == 1


async def test_tokens_keep_flowing_while_7_mib_cross_a_slow_link_each_way(tmp_path):
    async with server(tmp_path, silence=1.0) as rig, relay_to(rig.port, rate=2**22) as relay:
        await rig.add_worker(url=relay.url)
        async with rig.run(task(tokens=10**6)) as stream:
            # Its prompt goes to the worker, and comes back as ids. Each trip is longer than `silence`.
            large = asyncio.create_task(rig.outcome(task(tokens=1, filler="x" * 7 * 2**20)))
            carried = [relay.carried]
            async for _ in stream:
                carried.append(relay.carried)
                if large.done():
                    break
        assert await large == ([0], None)
        assert carried[-1] - carried[0] > 14 * 2**20
        assert max(after - before for before, after in pairwise(carried)) < 3 * 2**20
        assert (stream.recoveries, len(relay.writers)) == (0, 2)


async def test_proxy_variables_do_not_capture_the_link(tmp_path, monkeypatch):
    async with server(tmp_path) as rig, relay_to(rig.port) as proxy:
        for name in ("http_proxy", "https_proxy", "ws_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        await rig.add_worker()
        assert not proxy.writers
