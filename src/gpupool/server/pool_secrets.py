"""Gives every replica the same admin key, certificate and key to the bus, by way of their database.

Each keeps a copy in its own data folder, where the commands of its machine look for them.
"""

import logging
import secrets
import time
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection, func, select

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir, given_admin_key
from gpupool.server.certificate import CERTIFICATE_FILE, KEY_FILE, own_certificate
from gpupool.server.site import TlsChoice, public_host
from gpupool.server.store.database import open_database
from gpupool.server.store.locks import exclusive
from gpupool.server.store.schema import pool_secrets
from gpupool.server.store.upsert import upsert

log = logging.getLogger(__name__)

_ADMIN_KEY, _BUS_KEY = "admin-key", "bus-key"
_BY_VARIABLE = ""  # stands for an admin key that is never stored
_COMPANY = """
    SELECT count(*) > 0 FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = 'gpupool' AND pid <> pg_backend_pid()
"""
_MOST_SKEW = 2.0  # seconds between clocks


@dataclass(frozen=True)
class Shared:
    bus_key: bytes | None  # None: the database is this server's alone
    tls: TlsChoice  # to open the site with
    in_company: bool = False  # another process of gpupool is connected to the database


async def shared_secrets(url: str | None, data: DataDir, tls: TlsChoice, public_url: str | None) -> Shared:
    """Call it before opening the site. What the database lacks is taken from the folder, or made."""
    if not (url and url.startswith("postgres")):
        return Shared(None, tls)
    async with open_database(url) as db:
        return await db.write(partial(_share, data, tls, public_url))


def _share(data: DataDir, tls: TlsChoice, public_url: str | None, connection: Connection) -> Shared:
    exclusive(connection, "secrets")
    _check_clock(connection)
    known: dict[str, str] = dict(connection.execute(select(pool_secrets)).all())
    kept = {_BUS_KEY: known.get(_BUS_KEY) or secrets.token_hex(32), _ADMIN_KEY: _admin_key(data, known)}
    if tls == "auto":
        _adopt(data, KEY_FILE, known)
        if certificate := known.get(CERTIFICATE_FILE):
            data.write(CERTIFICATE_FILE, certificate)
        # It names no replica's own address, since a client that trusts one copy of it must reach them all.
        own_certificate(data, {"localhost", "127.0.0.1", "::1", public_host(public_url or "localhost")})
        kept |= {name: data.read(name) for name in (KEY_FILE, CERTIFICATE_FILE)}
        if public_url:
            tls = data.path / CERTIFICATE_FILE, data.path / KEY_FILE
    new = upsert(connection, pool_secrets)
    connection.execute(
        new.on_conflict_do_update(index_elements=["name"], set_={"text": new.excluded.text}),
        [{"name": name, "text": text} for name, text in kept.items()],
    )
    return Shared(bytes.fromhex(kept[_BUS_KEY]), tls, connection.exec_driver_sql(_COMPANY).scalar_one())


def _admin_key(data: DataDir, known: dict[str, str]) -> str:
    if given_admin_key():
        return _BY_VARIABLE
    if known.get(_ADMIN_KEY) == _BY_VARIABLE:
        raise ConfigError("This pool's servers take their admin key from GPUPOOL_ADMIN_KEY. Set it here too")
    _adopt(data, _ADMIN_KEY, known)
    return data.admin_key()


def _adopt(data: DataDir, name: str, known: dict[str, str]) -> None:
    """The folder's own may be another pool's, so it is set aside."""
    if name in known and (own := data.read(name)) != known[name]:
        if own:
            data.write(aside := f"{name}.{time.strftime('%Y%m%d-%H%M%S')}", own)
            log.warning("The database has another %s. This folder's is now %s", name, data.path / aside)
        data.write(name, known[name])


def _check_clock(connection: Connection) -> None:
    before = time.time()
    theirs = float(connection.execute(select(func.extract("epoch", func.clock_timestamp()))).scalar_one())
    if (skew := max(before - theirs, theirs - time.time())) > _MOST_SKEW:
        log.warning(
            "This machine's clock is %.0f s from the database's, so replicas may take each other's jobs. "
            "Set both by NTP",
            skew,
        )
