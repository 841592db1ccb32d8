"""Opening a link where the server or a proxy is at fault."""

import asyncio
import os
import socket
import struct

import pytest
from websockets.server import ServerProtocol

from gpupool.transport.dial import Remote, dial
from gpupool.transport.pieces import LinkError


def accept_and_reset(listener):
    connection, _ = listener.accept()
    with connection:
        protocol = ServerProtocol()
        while not (events := protocol.events_received()):
            protocol.receive_data(connection.recv(4096))
        protocol.send_response(protocol.accept(events[0]))
        protocol.send_close()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.sendall(b"".join(protocol.data_to_send()))


async def test_a_connection_that_is_reset_as_it_opens_is_only_a_lost_link():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = Remote(f"http://127.0.0.1:{listener.getsockname()[1]}")
        for _ in range(20):  # the reset has to win a race with the client
            serving = asyncio.create_task(asyncio.to_thread(accept_and_reset, listener))
            with pytest.raises(LinkError):
                async with dial(remote, "/link", "token") as link:
                    await link.receive()
            await serving


@pytest.mark.parametrize("proxy", ["me:hunter2@127.0.0.1:1", "http://me:hunter2", "http://me:hunter2@[::1"])
async def test_a_wrong_proxy_is_named_without_its_password(monkeypatch, proxy):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("https_proxy", proxy)
    with pytest.raises(LinkError, match="HTTPS_PROXY") as failure:
        async with dial(Remote("https://pool.invalid"), "/link", "token"):
            pass
    assert "hunter2" not in str(failure.value)
