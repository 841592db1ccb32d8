"""Sign-in links and sessions. Each is signed with the admin key, so every replica can check it."""

import asyncio
import hmac
import logging
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from sqlalchemy import Connection, delete, select

from gpupool.protocol.events import TaskError
from gpupool.server import audit
from gpupool.server.console.tables import spent_passes
from gpupool.server.store.database import Database
from gpupool.server.store.upsert import upsert

Kind = Literal["link", "session"]

PREFIXES: dict[Kind, str] = {"link": "gpl-", "session": "gps-"}
LIFETIMES: dict[Kind, int] = {"link": 24 * 3600, "session": 7 * 24 * 3600}  # seconds
_PASS = re.compile(r"(gp[ls]-([0-9a-f]{12})([0-9a-f]{8}))([0-9a-f]{32})")  # id, expiry, signature
_FRESH_SECONDS = 2.0  # for which a sign-out on another replica may go unnoticed
_READ_SECONDS = 1.0

log = logging.getLogger(__name__)


class Pass(NamedTuple):
    id: str
    expires_at: int


class Passes:
    def __init__(self, db: Database, admin_key: str, clock: Callable[[], float] = time.time) -> None:
        self._db = db
        self._key = admin_key.encode()
        self._clock = clock
        self._spent: set[str] = set()
        self._next_read = 0.0

    def issue(self, kind: Kind) -> str:
        body = f"{PREFIXES[kind]}{secrets.token_hex(6)}{int(self._clock()) + LIFETIMES[kind]:08x}"
        return body + self._signature(body)

    def read(self, text: str, kind: Kind) -> Pass | None:
        """None unless it is genuine and has not expired. It may have been spent."""
        match = _PASS.fullmatch(text)
        if not match or not text.startswith(PREFIXES[kind]):
            return None
        genuine = hmac.compare_digest(match[4], self._signature(match[1]))
        found = Pass(match[2], int(match[3], 16))
        return found if genuine and self._clock() < found.expires_at else None

    async def is_spent(self, session: Pass) -> bool:
        if self._clock() >= self._next_read:
            with suppress(TaskError, TimeoutError):  # the copy then stands, as that of the keys does
                async with asyncio.timeout(_READ_SECONDS):
                    await self.refresh()
        return session.id in self._spent

    async def refresh(self) -> None:
        self._next_read = self._clock() + _FRESH_SECONDS
        query = select(spent_passes.c.id)
        self._spent.update(await self._db.read(lambda connection: connection.scalars(query).all()))

    async def spend(self, used: Pass) -> bool:
        """False if it was spent already. Raises `TaskError` if the database cannot be written."""

        def write(connection: Connection) -> bool:
            connection.execute(delete(spent_passes).where(spent_passes.c.expires_at < self._clock()))
            new = upsert(connection, spent_passes).values(used._asdict()).on_conflict_do_nothing()
            return connection.execute(new.returning(spent_passes.c.id)).first() is not None

        first = await self._db.write(write)
        self._spent.add(used.id)
        return first

    async def sign_in(self, address: str) -> str:
        """A new session. A full disk must not keep out the admin who comes to make room."""
        try:
            await self._db.write(lambda connection: audit.record(connection, "console.sign_in", address))
        except TaskError as error:
            log.warning("A sign-in from %s is missing from the log of admin actions. %s", address, error)
        return self.issue("session")

    def _signature(self, body: str) -> str:
        return hmac.new(self._key, f"console {body}".encode(), "sha256").hexdigest()[:32]
