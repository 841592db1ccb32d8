"""Makes and revokes keys, and tells who holds a secret from a copy of them in memory."""

import asyncio
import hashlib
import secrets
import time
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec.structs import asdict
from sqlalchemy import ColumnElement, Connection, Row, insert, select, update

from gpupool.api.service import Caller
from gpupool.protocol.events import TaskError
from gpupool.protocol.keys import KeyRequest, KeyView, NewKey
from gpupool.server import audit
from gpupool.server.bus import REVOKED, Bus, BusMessage, Revoked
from gpupool.server.store.database import Database
from gpupool.server.store.schema import api_keys

_LOOKUP_SECONDS = 1.0  # the least time between, and the most spent on, reads that unknown secrets cause
_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


@dataclass(frozen=True)
class Key:
    """What a key may do. None is no limit."""

    caller: Caller
    requests_per_minute: int | None = None
    max_concurrent: int | None = None
    token_budget: int | None = None
    expires_at: float | None = None


ADMIN = Key(Caller("admin", admin=True))


class Keys:
    """Only digests are kept and compared, so the time that a check takes says nothing of a secret."""

    def __init__(self, db: Database, admin_key: str, bus: Bus) -> None:
        self._db = db
        self._bus = bus
        self._admin = _digest(admin_key)
        self._ids: dict[str, str] = {}  # by digest
        self._keys: dict[str, Key] = {}  # by id: all that are not revoked
        self._version = 0  # of the copy, so that a read which something newer overtook is dropped
        self._lookup = asyncio.Lock()
        self._next_lookup = 0.0

    def listening(self) -> AbstractAsyncContextManager[None]:
        """Hears of other replicas' revocations sooner than the next `refresh` would."""
        return self._bus.subscribe(REVOKED, self._forget)

    async def authenticate(self, secret: str) -> Caller | None:
        digest = _digest(secret)
        if digest == self._admin:
            return ADMIN.caller
        if digest not in self._ids:
            await (self._look_up(digest) if self._db.shared else self._look_for_new_keys())
        key = self._keys.get(self._ids.get(digest, ""))
        return key.caller if key and not _past(key.expires_at) else None

    async def caller(self, key_id: str) -> Caller | None:
        """None once the key is revoked or has expired."""
        key = await self.key(key_id)
        return key.caller if key else None

    async def key(self, key_id: str) -> Key | None:
        if key_id == ADMIN.caller.key_id:
            return ADMIN
        key = self._keys.get(key_id)
        if key is None:  # revoked, or newer than the copy: a job's fate may hang on which
            rows = await self._db.read(lambda connection: _rows(connection, api_keys.c.id == key_id))
            key = _key(rows[0]) if rows and rows[0].revoked_at is None else None
        return key if key and not _past(key.expires_at) else None

    async def refresh(self) -> None:
        """Takes up what other servers on the same database have changed."""

        def read(connection: Connection) -> tuple[dict[str, str], dict[str, Key]]:
            rows = _rows(connection, api_keys.c.revoked_at.is_(None))
            return {row.digest: row.id for row in rows}, {row.id: _key(row) for row in rows}

        version = self._version
        ids, keys = await self._db.read(read)
        if version == self._version:
            self._ids, self._keys = ids, keys
            self._version += 1

    async def _look_for_new_keys(self) -> None:
        with suppress(TaskError, TimeoutError):  # the copy then stands
            async with asyncio.timeout(_LOOKUP_SECONDS), self._lookup:
                if time.monotonic() >= self._next_lookup:
                    self._next_lookup = time.monotonic() + _LOOKUP_SECONDS
                    await self.refresh()

    async def _look_up(self, digest: str) -> None:
        """Another replica may have made it a moment ago. However many arrive, they take one reader."""
        wanted = api_keys.c.digest == digest, api_keys.c.revoked_at.is_(None)
        with suppress(TaskError, TimeoutError):
            async with asyncio.timeout(_LOOKUP_SECONDS), self._lookup:
                if digest not in self._ids:
                    for row in await self._db.read(lambda connection: _rows(connection, *wanted)):
                        self._take(row)

    def _take(self, row: Row[Any]) -> None:
        self._ids[row.digest], self._keys[row.id] = row.id, _key(row)
        self._version += 1

    def _forget(self, news: BusMessage) -> None:
        assert isinstance(news, Revoked)
        self._keys.pop(news.id, None)
        self._version += 1

    async def create(self, request: KeyRequest) -> NewKey:
        if "\0" in (request.name or ""):
            raise TaskError("invalid_request", "`name` must not hold a NUL.", "name")
        key_id, secret = f"key_{secrets.token_hex(8)}", f"gp-{secrets.token_urlsafe(32)}"
        statement = insert(api_keys).values(
            id=key_id,
            digest=_digest(secret),
            name=request.name or "",
            allow_guests=bool(request.allow_guests),
            requests_per_minute=request.requests_per_minute,
            max_concurrent=request.max_concurrent,
            token_budget=request.token_budget,
            models=request.models,
            created_at=time.time(),
            expires_at=_expiry(request.expires_at),
            tokens_used=0,
        )

        def write(connection: Connection) -> Row[Any]:
            connection.execute(statement)
            audit.record(connection, "key.create", key_id)
            return _rows(connection, api_keys.c.id == key_id)[0]

        row = await self._db.write(write)
        self._take(row)
        return NewKey(**asdict(_view(row)), key=secret)

    async def revoke(self, key_id: str) -> KeyView:
        """Safe to repeat. The key's record stays, since usage names it."""
        if key_id == ADMIN.caller.key_id:
            message = "The admin key cannot be revoked. Restart the server with a new GPUPOOL_ADMIN_KEY."
            raise TaskError("invalid_request", message)

        def write(connection: Connection) -> list[Row[Any]]:
            live = update(api_keys).where(api_keys.c.id == key_id, api_keys.c.revoked_at.is_(None))
            if connection.execute(live.values(revoked_at=time.time())).rowcount:
                audit.record(connection, "key.revoke", key_id)
            return _rows(connection, api_keys.c.id == key_id)

        rows = await self._db.write(write) if key_id.isprintable() else []
        if not rows:  # the text is not repeated, since it may be the secret
            raise TaskError("not_found", "No key has that id. `gpupool key list` shows the ids.")
        self._forget(news := Revoked(key_id))
        self._bus.publish(REVOKED, news)
        return _view(rows[0])

    async def views(self) -> list[KeyView]:
        """Every key ever made, the oldest first."""
        return [_view(row) for row in await self._db.read(_rows)]


def _digest(secret: str) -> str:
    """A quick hash is enough: a stored secret is 256 random bits."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def _rows(connection: Connection, *conditions: ColumnElement[bool]) -> list[Row[Any]]:
    return list(connection.execute(select(api_keys).where(*conditions).order_by(api_keys.c.created_at)))


def _past(moment: float | None) -> bool:
    return moment is not None and moment <= time.time()


def unix_seconds(moment: datetime) -> float:
    """A time with no offset is in UTC, wherever the server stands."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _expiry(given: datetime | float | None) -> float | None:
    moment = unix_seconds(given) if isinstance(given, datetime) else given
    if moment is not None and not time.time() < moment < _LAST_MOMENT:
        message = "`expires_at` must be a future time before the year 9999, in RFC 3339 or Unix seconds."
        raise TaskError("invalid_request", message, "expires_at")
    return moment


def _key(row: Row[Any]) -> Key:
    models = None if row.models is None else frozenset(name.casefold() for name in row.models)
    caller = Caller(row.id, allow_guests=row.allow_guests, models=models)
    return Key(caller, row.requests_per_minute, row.max_concurrent, row.token_budget, row.expires_at)


def _view(row: Row[Any]) -> KeyView:
    status: Literal["active", "expired", "revoked"] = "expired" if _past(row.expires_at) else "active"
    return KeyView(
        id=row.id,
        name=row.name,
        status=status if row.revoked_at is None else "revoked",
        allow_guests=row.allow_guests,
        requests_per_minute=row.requests_per_minute,
        max_concurrent=row.max_concurrent,
        token_budget=row.token_budget,
        tokens_used=row.tokens_used,
        models=None if row.models is None else tuple(row.models),
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        expires_at=row.expires_at and datetime.fromtimestamp(row.expires_at, UTC),
        revoked_at=row.revoked_at and datetime.fromtimestamp(row.revoked_at, UTC),
    )
