"""Opening a connection to the next member of a ring."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gpupool.protocol.rings import Peer
from gpupool.protocol.timing import Timing
from gpupool.transport.dial import Refused, Remote, dial
from gpupool.transport.link import Link
from gpupool.transport.pieces import LinkError
from gpupool.transport.url import server_url
from gpupool.worker.hops.listener import HOPS_PATH, PEER_FRAMES, PeerFrame

_CONNECT_SECONDS = 2.0  # three round trips. A firewall that drops packets holds a new ring up this long
_FIRST_RETRY = 0.02  # seconds


@asynccontextmanager
async def dial_peer(peer: Peer, inlet: str, timing: Timing) -> AsyncIterator[Link[PeerFrame]]:
    """Raises `LinkError`, which is `Refused` if the peer answers but never learns of the ring."""
    host = f"[{peer.host}]" if ":" in peer.host else peer.host
    try:
        url = server_url(f"https://{host}:{peer.port}")
    except ValueError as error:
        raise LinkError(str(error)) from None
    remote = Remote(url, peer.pin, timeout=_CONNECT_SECONDS, direct=True)
    async with AsyncExitStack() as stack:
        wait = _FIRST_RETRY
        while True:
            try:
                socket = await stack.enter_async_context(dial(remote, HOPS_PATH, inlet))
                break
            except Refused:  # members hear of a ring at different moments
                if wait > timing.silence / 8:
                    raise
            await asyncio.sleep(wait)
            wait *= 1.5
        yield Link(socket, PEER_FRAMES, timing)
