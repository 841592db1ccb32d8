"""A machine's membership of a pool: taking it up by an invite, finding it in the settings, giving it up."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpupool.config import ConfigError, WorkerConfig, load_config
from gpupool.config.datadir import DataDir, checked_key
from gpupool.protocol.enrolment import InviteToken, Join
from gpupool.protocol.join_lines import shareable_mirrors
from gpupool.transport.dial import Remote
from gpupool.transport.pieces import LinkError
from gpupool.transport.url import server_url
from gpupool.worker.identity import Identity, keep_identity, read_identity, token_for
from gpupool.worker.uplink import join, resign

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 5


@dataclass(frozen=True)
class Member:
    worker_id: str
    remote: Remote
    token: str = field(repr=False)

    async def resign(self) -> None:
        """Raises `LinkError` if the server could not be told."""
        await resign(replace(self.remote, timeout=min(self.remote.timeout, _FAREWELL_SECONDS)), self.token)


def member_settings(
    file: Path | None, data: DataDir, model: str | None = None, server: str | None = None
) -> WorkerConfig:
    """With the folder's identity. Its mirrors join the environment, unless the owner has named others."""
    identity = read_identity(data)
    config = load_config(file, model=model, server=server, enrolled=identity)
    named = shareable_mirrors(os.environ)
    for name, url in shareable_mirrors(identity.mirrors if identity else {}).items():
        if name not in named:
            os.environ.setdefault(name, url)
    return config


def membership(config: WorkerConfig, data: DataDir) -> Member:
    """`config` must have been loaded with the folder's identity, if it has one."""
    if config.token is None:
        raise ConfigError(
            f"This machine has not joined a pool ({data.path} holds no identity). Ask its admin to run "
            "`gpupool invite`, and run the command that it prints. `gpupool up` starts a pool of your own"
        )
    if config.worker_id is None:
        raise ConfigError("token is set, but worker_id is not. Set both, or remove token and use an invite")
    token, identity = checked_key(config.token, "the setting `token`"), read_identity(data)
    if identity and identity.token != token:
        log.warning("The setting `token` outranks the identity that this machine was given when it joined")
    pin = identity.pin if identity and identity.token == token else None
    return Member(config.worker_id, remote_of(config, pin), token)


async def accept_invite(invite: InviteToken, config: WorkerConfig, data: DataDir) -> None:
    """Keep the identity that it gives. With that identity already here, the server is not needed."""
    remote, token, former = remote_of(config, invite.pin), token_for(data, invite.secret), read_identity(data)
    if former and (former.token, former.url) == (token, remote.url):
        return
    joined = await join(remote, invite.secret, Join(token, config.name, config.region))
    mirrors = shareable_mirrors(os.environ)
    keep_identity(data, Identity(joined.worker_id, token, remote.url, invite.pin, joined.guest, mirrors))
    log.info("Joined the pool at %s as %s", remote, "a guest" if joined.guest else "a member")
    if former and former.token != token:
        with suppress(LinkError):  # then it is only listed there as offline
            await Member(
                former.worker_id, replace(remote, url=former.url, pin=former.pin), former.token
            ).resign()


def remote_of(config: WorkerConfig, pin: str | None) -> Remote:
    written = config.server.url
    try:
        url = server_url(written if "://" in written or not pin else f"https://{written}")
    except ValueError as error:
        shown = written.rpartition("@")[2]  # what comes before may be a password
        raise ConfigError(
            f"server.url ({shown!r:.100}) cannot be used: {error}. "
            "Set it, or --server, to the URL in the invite, such as https://pool.example.com"
        ) from None
    if pin and not url.startswith("https:"):
        raise ConfigError(f"server.url ({url}) must start with https://, since the invite pins a certificate")
    return Remote(url, pin, config.server.verify_ssl, config.server.timeout)
