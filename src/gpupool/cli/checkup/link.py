"""Checks the way to the server, a step at a time: the address, its certificate, WebSockets, the token."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace

from gpupool.cli.checkup.finding import Finding
from gpupool.cli.updating import fetch_package
from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.protocol.enrolment import JOIN_PATH
from gpupool.protocol.frames import LINK_PATH
from gpupool.server.package import own_wheel
from gpupool.transport.dial import Refused, Remote, dial
from gpupool.transport.link import VersionMismatch, hear_hello
from gpupool.transport.pieces import LinkError
from gpupool.transport.url import reach
from gpupool.worker.membership import Member, membership, remote_of

_UPGRADES = (
    "have the server's proxy forward the Upgrade and Connection headers, as docs/pool.md does for nginx. "
    "If the proxy is this network's, use https://, or put the server in NO_PROXY"
)


def check_link(config: WorkerConfig, data: DataDir, asked: bool) -> Iterator[Finding]:
    """`asked` says that a flag named the server. The token goes only to the one that the settings name."""
    member = membership(config, data) if config.token else None
    if member and not asked:
        remote = member.remote
    elif asked:
        remote, pin = remote_of(config, None), member.remote.pin if member else data.pin()
        if (
            pin
            and remote.url.startswith("https:")
            and _answers_plain_requests(pinned := replace(remote, pin=pin))
        ):
            remote = pinned  # it is this machine's own pool, by whatever address
        member = None
    elif url := data.url():
        remote = Remote(url, data.pin(), direct=True)
    else:
        yield Finding("ok", "link", "This machine is in no pool. `--server URL` tries the way to one")
        return

    if trouble := asyncio.run(_try_websocket(remote, member)):
        yield _explain(remote, trouble)
        return
    known = ", and it knows this machine" if member else ""
    yield Finding("ok", "link", f"WebSockets reach {remote}{known}")
    if remote.url.startswith("http:") and reach(remote.url) == "public":
        text = "Prompts and tokens cross the internet unencrypted"
        yield Finding("warning", "link", text, "have the admin start the server with `--tls auto`")
    elif remote.url.startswith("https:") and not (remote.pin or remote.verify):
        text = "The server's certificate is not checked, so anyone on the way could pose as it"
        yield Finding("warning", "link", text, "remove server.verify_ssl, and ask for a new invite")
    if member and (theirs := fetch_package(member).version) != own_wheel().version:
        yield Finding("warning", "link", f"The server runs another version, {theirs}", "run `gpupool update`")


async def _try_websocket(remote: Remote, member: Member | None) -> LinkError | None:
    """It never says hello, so a running worker keeps its link."""
    try:
        async with dial(remote, *(LINK_PATH, member.token) if member else (JOIN_PATH, "none")) as socket:
            await hear_hello(socket, "worker", "server", remote.timeout)
    except LinkError as error:
        # With no invite, the server's own refusal shows that a WebSocket's request got through.
        return None if isinstance(error, Refused) and not member else error
    return None


def _explain(remote: Remote, trouble: LinkError) -> Finding:
    if isinstance(trouble, Refused | VersionMismatch):
        return Finding("problem", "link", str(trouble))
    if _answers_plain_requests(remote):
        text = f"{remote} answers plain requests, but a proxy on the way drops WebSockets"
        return Finding("problem", "link", text, _UPGRADES)
    return Finding("problem", "link", f"No link to {remote}: {trouble}")


def _answers_plain_requests(remote: Remote) -> bool:
    try:
        return remote.get("/health").text.startswith('{"status"')
    except LinkError:
        return False
