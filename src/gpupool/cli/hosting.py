"""Running a server from the command line, and telling the admin how to call it."""

import asyncio
import json
import logging
import secrets
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.request import getproxies

from gpupool.cli.lifetime import first_of, run_until_stopped, say
from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir, given_admin_key
from gpupool.config.sources import load_dotenv
from gpupool.host.crowds import prepare_for_crowds
from gpupool.host.installation import extra_advice
from gpupool.host.logs import LogFormat, log_to_stderr
from gpupool.host.shell import command_line, pinning_flags
from gpupool.protocol.timing import Timing
from gpupool.server.bus import Bus, LocalBus
from gpupool.server.pool_secrets import shared_secrets
from gpupool.server.serve import Server, serve
from gpupool.server.site import TlsChoice, open_site
from gpupool.transport.url import reach

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hosting:
    """The flags of `gpupool server`."""

    host: str
    port: int
    public_url: str | None
    tls: TlsChoice
    database_url: str | None
    retention_days: int | None
    nats_url: str | None = None


def tls_choice(tls: Literal["auto"] | None, certificate: Path | None, key: Path | None) -> TlsChoice:
    if certificate and key and not tls:
        return certificate.expanduser(), key.expanduser()
    if certificate or key:
        raise ConfigError("Give either `--tls auto`, or both --tls-cert and --tls-key")
    return tls


def run_server(hosting: Hosting, data: DataDir, drain_seconds: float, log_format: LogFormat) -> None:
    async def main(stop: asyncio.Event, hurry: asyncio.Event) -> None:
        async with hosted(hosting, data, Timing()) as server:
            say(welcome(server, ["Workers: `gpupool invite` prints the command that joins a machine"]))
            await stop.wait()
            await drain(server, drain_seconds, hurry)

    load_dotenv()
    log_to_stderr(logging.INFO, log_format)
    run_until_stopped(main)


@asynccontextmanager
async def hosted(hosting: Hosting, data: DataDir, timing: Timing) -> AsyncIterator[Server]:
    """A server that this machine's commands can find."""
    prepare_for_crowds()
    async with AsyncExitStack() as stack:
        stack.enter_context(data.claim("server"))
        shared = await shared_secrets(hosting.database_url, data, hosting.tls, hosting.public_url)
        if shared.in_company and not hosting.nats_url:
            log.warning("Another server seems to use this database. To act as one, each needs --nats-url")
        site = stack.enter_context(
            open_site(data, hosting.host, hosting.port, hosting.public_url, shared.tls)
        )
        bus = await stack.enter_async_context(_open_bus(hosting.nats_url, shared.bus_key, timing))
        async with serve(site, data, bus, timing, hosting.database_url, hosting.retention_days) as server:
            data.remember_url(site.url, site.pin)
            if site.public_url.startswith("http:") and reach(site.public_url) == "public":
                log.warning("Keys and prompts will cross the internet unencrypted. Add `--tls auto`")
            yield server


def _open_bus(url: str | None, key: bytes | None, timing: Timing) -> AbstractAsyncContextManager[Bus]:
    if not url:
        return nullcontext(LocalBus())
    try:
        from gpupool.server.nats import open_nats
    except ImportError:
        raise ConfigError(f"--nats-url needs the package nats-py: {extra_advice('scale')}") from None
    if key is None:
        log.warning("This server will have no replicas: they need --database-url to name PostgreSQL")
    return open_nats(url, key or secrets.token_bytes(32), timing)


async def drain(server: Server, seconds: float, hurry: asyncio.Event) -> None:
    """Let open requests finish while the workers are still linked, and then end any that are left."""
    if not hurry.is_set():
        await first_of(server.drain(seconds), hurry.wait())
    server.dispatcher.stop()


def welcome(server: Server, rows: Sequence[str], model: str | None = None) -> str:
    """Its `curl` line chats with `model`, or else lists the models."""
    site, key = server.site, server.admin_key
    rows = [*rows, f"URL:     {site.url}/v1"]
    if site.public_url != site.url:
        rows.append(f"Public:  {site.public_url}/v1")
    if given_admin_key() and not sys.stdout.isatty():  # the admin has the key, and a log's readers must not
        key = "YOUR_KEY"
        rows += ["Key:     the one in GPUPOOL_ADMIN_KEY", f"Console: {site.url}/"]
    else:
        rows += [f"Key:     {key}", f"Console: {server.console.link(site.url)}"]
    curl = ["curl", f"{site.url}/v1/{'chat/completions' if model else 'models'}"]
    if getproxies():
        curl += ["--noproxy", "*"]
    if certificate := site.certificate:
        if certificate.self_signed:
            rows += [
                f"Cert:    {certificate.file}",
                f"Pin:     {certificate.pin} (GPUPOOL_PIN, for commands on other machines)",
            ]
        curl += pinning_flags(certificate.pin)
    curl += ["-H", f"Authorization: Bearer {key}"]
    if model:
        request = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
        curl += ["-H", "Content-Type: application/json", "-d", json.dumps(request)]
    return "\n".join(["", "gpupool is ready. Ctrl-C stops it.", "", *rows, "", command_line(curl), ""])
