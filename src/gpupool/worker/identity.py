"""Who this machine is to its pool, as kept in the data folder."""

import hmac
import secrets
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir

_FILE = "identity.json"
_SEED = "identity-seed"
_VERSION = 1


class _Versioned(Struct, frozen=True, kw_only=True):
    version: int = _VERSION


class Identity(_Versioned, frozen=True):
    worker_id: str
    token: Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
    url: str
    pin: str | None = None
    guest: bool = False
    mirrors: dict[str, str] = {}  # those in force when it joined, by their variables


def read_identity(data: DataDir) -> Identity | None:
    text = data.read(_FILE)
    if not text:
        return None
    try:
        if msgspec.json.decode(text, type=_Versioned).version > _VERSION:
            raise ConfigError(f"A newer gpupool wrote {data.path / _FILE}. Upgrade gpupool on this machine")
        return msgspec.json.decode(text, type=Identity)
    except msgspec.DecodeError as error:
        raise ConfigError(
            f"{data.path / _FILE} is damaged ({error}). Delete it, and run the invite's command again"
        ) from None


def keep_identity(data: DataDir, identity: Identity) -> None:
    data.write(_FILE, msgspec.json.format(msgspec.json.encode(identity)).decode())


def forget_identity(data: DataDir) -> None:
    data.remove(_FILE)
    data.remove(_SEED)


def token_for(data: DataDir, invite: str) -> str:
    """The token that this machine asks for with an invite: always the same, and no other machine's."""
    seed = data.read(_SEED) or data.write(_SEED, secrets.token_urlsafe(32))
    return "gpw-" + hmac.digest(seed.encode(), invite.encode(), "sha256").hex()
