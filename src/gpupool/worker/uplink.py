"""A worker's outbound connection to its server: joining, staying linked, and leaving."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import NoReturn

import msgspec

from gpupool.errors import GpupoolError
from gpupool.protocol.enrolment import JOIN_PATH, LEAVE_PATH, Join, Joined, Refusal
from gpupool.protocol.frames import LINK_PATH, ToWorker
from gpupool.protocol.timing import Timing
from gpupool.transport.dial import Refused, Remote, dial
from gpupool.transport.link import Link, VersionMismatch, decode, encode, greet
from gpupool.transport.pieces import LinkError

log = logging.getLogger(__name__)

_FRAMES: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
_VERDICT: msgspec.msgpack.Decoder[Joined | Refusal] = msgspec.msgpack.Decoder(Joined | Refusal)
_LONGEST_RETRY = 30.0  # seconds


class Uplink:
    def __init__(self, remote: Remote, token: str, first_retry: float = 2) -> None:
        """`first_retry` is the seconds before a lost link is tried again."""
        self.remote = remote
        self.token = token
        self._first_retry = first_retry
        self.linked = asyncio.Event()  # set while the link is up

    async def stay_linked(
        self, serve: Callable[[Link[ToWorker]], Awaitable[None]], timing: Timing
    ) -> NoReturn:
        """Call `serve` with each new link. Raises `GpupoolError` once trying again cannot help."""
        wait, complaint, was_linked = self._first_retry, None, False
        while True:
            try:
                async with dial(self.remote, LINK_PATH, self.token) as socket:
                    link = Link(socket, _FRAMES, timing)
                    await link.greet(ours="worker", theirs="server")
                    if complaint:
                        log.info("Linked to the server")
                    wait, complaint, was_linked = self._first_retry, None, True
                    self.linked.set()
                    await serve(link)
            except LinkError as error:
                # A server that has forgotten a worker may only have been started on the wrong data folder.
                final = ("revoked",) if was_linked else ("revoked", "unknown_worker")
                if isinstance(error, VersionMismatch) or (isinstance(error, Refused) and error.code in final):
                    raise
                if complaint != (complaint := _trouble(self.remote, error)):
                    log.warning("No link to %s. Trying again", complaint)
            finally:
                self.linked.clear()
            await asyncio.sleep(wait * random.uniform(0.5, 1.0))  # a restarted server is not stampeded
            wait = max(wait, min(2 * wait, _LONGEST_RETRY))


async def join(remote: Remote, invite: str, request: Join) -> Joined:
    """Spend an invite. The same request may be made again."""
    try:
        async with dial(remote, JOIN_PATH, invite) as socket:
            await greet(socket, "worker", "server", remote.timeout)
            async with asyncio.timeout(remote.timeout):
                await socket.send(encode(request))
                verdict = decode(_VERDICT, await socket.receive())
    except (Refused, VersionMismatch):
        raise
    except (LinkError, TimeoutError) as error:
        raise GpupoolError(
            f"Cannot join {_trouble(remote, error)}. The same command can be run again."
        ) from None
    if isinstance(verdict, Refusal):
        raise Refused(verdict)
    return verdict


async def resign(remote: Remote, token: str) -> None:
    """Have the server forget this worker. Raises `LinkError` if it could not be told."""
    try:
        async with dial(remote, LEAVE_PATH, token):
            pass
    except Refused as refusal:
        if refusal.code == "unavailable":
            raise


def _trouble(remote: Remote, error: Exception) -> str:
    cause = str(error).rstrip(".") or "it did not answer"
    shown = "".join(letter if letter.isprintable() else " " for letter in cause)  # a server wrote part of it
    return f"{remote} (server.url): {shown}"
