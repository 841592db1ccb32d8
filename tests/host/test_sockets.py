"""The listening socket."""

import asyncio
import socket

from gpupool.host.sockets import listen


async def test_accepted_connections_send_each_token_at_once():
    no_delay = asyncio.get_running_loop().create_future()

    def accept(reader, writer):
        no_delay.set_result(
            writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        )
        writer.close()

    listener = listen("127.0.0.1", 0)
    async with await asyncio.start_server(accept, sock=listener):
        _, writer = await asyncio.open_connection(*listener.getsockname())
        assert await no_delay
        writer.close()
