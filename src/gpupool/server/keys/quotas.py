"""Holds a key to its limits over all replicas, by counting its requests in the database that they share."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, NoReturn

from sqlalchemy import Connection, delete, func, insert, select

from gpupool.protocol.events import TaskError
from gpupool.protocol.timing import Timing
from gpupool.server.keys.registry import Key
from gpupool.server.keys.rules import WINDOW, over_budget, over_rate, over_slots
from gpupool.server.store.database import Database
from gpupool.server.store.locks import exclusive
from gpupool.server.store.schema import api_keys, key_charges, key_slots
from gpupool.server.store.slices import slices
from gpupool.server.store.upsert import upsert

_PATIENCE = 2.0  # seconds that a request waits for its count
_SECOND_LOOK = 0.1  # seconds. A request that has just ended on another replica may not be struck off yet
_SWEEP_EVERY = 64  # charges of one key


class _Refusal(NamedTuple):
    error: TaskError
    for_slots: bool = False
    until: float = 0.0  # no request of the key can pass before this


class Quotas:
    """While the database is away it refuses nothing, which leaves each replica to count by itself."""

    def __init__(self, db: Database, timing: Timing) -> None:
        self._db = db
        self._timing = timing
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # these two go by key
        self._barred_until: dict[str, float] = {}
        self._asked: set[str] = set()  # slots that may have a row
        self._held: dict[str, str] = {}  # those of them that were granted, with their keys
        self._freed: set[str] = set()  # slots to strike off
        self._stirred = asyncio.Event()
        self._away = False

    @contextmanager
    def slot(self) -> Iterator[str]:
        """A name for `admit` to take a slot under, which is given back when the block ends."""
        name = uuid.uuid4().hex
        try:
            yield name
        finally:
            self._held.pop(name, None)
            if name in self._asked:
                self._asked.remove(name)
                self._freed.add(name)
                self._stirred.set()

    async def admit(self, key: Key, slot: str | None = None) -> None:
        """Charges one request. Raises `TaskError`, and charges nothing, if the key is at a limit."""
        if not (slot or key.requests_per_minute or key.token_budget is not None):
            return
        refusal = await self._ask(key, slot)
        if refusal and refusal.for_slots:
            await asyncio.sleep(_SECOND_LOOK)
            refusal = await self._ask(key, slot)
        if refusal:
            raise refusal.error
        if slot:
            self._asked.add(slot)
            self._held[slot] = key.caller.key_id

    async def keep(self) -> NoReturn:
        """Renews the slots that are held, and strikes off the others. A lost replica's slots lapse."""
        renew_at = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(renew_at - time.monotonic()):
                    await self._stirred.wait()
            self._stirred.clear()
            held: dict[str, str] = {}
            if time.monotonic() >= renew_at:
                held, renew_at = dict(self._held), time.monotonic() + self._timing.beat
            freed, self._freed = self._freed, set()
            if held or freed or self._away:
                try:
                    await self._db.write(partial(_renew, held, freed, self._timing.silence))
                except TaskError:
                    self._away = True
                else:
                    self._away = False

    async def _ask(self, key: Key, slot: str | None) -> _Refusal | None:
        """One at a time for each key, so that no key takes all the database's writers."""
        key_id = key.caller.key_id
        async with self._turns[key_id]:
            if (wait := self._barred_until.get(key_id, 0) - time.time()) > 0:
                return _Refusal(over_rate(key.requests_per_minute, wait))
            if self._away:
                return None
            self._asked.update([slot] if slot else ())
            try:
                async with asyncio.timeout(_PATIENCE):
                    refusal = await self._db.write(partial(_admit, key, slot, self._timing.silence))
            except (TaskError, TimeoutError):
                self._away = True
                return None
            self._barred_until[key_id] = refusal.until if refusal else 0.0
            return refusal


def _admit(key: Key, slot: str | None, lease: float, connection: Connection) -> _Refusal | None:
    key_id = key.caller.key_id
    _need_not_outlast_a_crash(connection)
    exclusive(connection, f"requests {key_id}")
    now = time.time()
    if key.token_budget is not None:
        spent = connection.scalar(select(api_keys.c.tokens_used).filter_by(id=key_id)) or 0
        if spent >= key.token_budget:
            return _Refusal(over_budget(key.token_budget))
    if slot and key.max_concurrent:
        taken = select(func.count()).where(key_slots.c.key_id == key_id, key_slots.c.until > now)
        if connection.execute(taken).scalar_one() >= key.max_concurrent:
            return _Refusal(over_slots(key.max_concurrent), for_slots=True)
    if key.requests_per_minute and (wait := _charge(connection, key_id, key.requests_per_minute, now)):
        return _Refusal(over_rate(key.requests_per_minute, wait), until=now + wait)
    if slot:
        connection.execute(insert(key_slots).values(id=slot, key_id=key_id, until=now + lease))
    return None


def _charge(connection: Connection, key_id: str, limit: int, now: float) -> float | None:
    """As `Rate.charge`. Charges are numbered, so that only the one `limit` places back is read."""
    number = (connection.scalar(select(func.max(key_charges.c.number)).filter_by(key_id=key_id)) or 0) + 1
    oldest = connection.scalar(select(key_charges.c.at).filter_by(key_id=key_id, number=number - limit))
    if oldest is not None and oldest > now - WINDOW:
        return float(oldest + WINDOW - now)
    connection.execute(insert(key_charges).values(key_id=key_id, number=number, at=now))
    if number % _SWEEP_EVERY == 0:
        connection.execute(
            delete(key_charges).filter_by(key_id=key_id).where(key_charges.c.at <= now - WINDOW)
        )
    return None


def _renew(held: Mapping[str, str], freed: Collection[str], lease: float, connection: Connection) -> None:
    """A slot that was granted while the database was away gets its row here."""
    _need_not_outlast_a_crash(connection)
    now = time.time()
    for part in slices(freed):
        connection.execute(delete(key_slots).where(key_slots.c.id.in_(part)))
    if held:
        new = upsert(connection, key_slots)
        rows = [{"id": slot, "key_id": key_id, "until": now + lease} for slot, key_id in held.items()]
        connection.execute(
            new.on_conflict_do_update(index_elements=["id"], set_={"until": now + lease}), rows
        )
        lapsed = select(key_slots.c.id).where(key_slots.c.until < now).with_for_update(skip_locked=True)
        connection.execute(delete(key_slots).where(key_slots.c.id.in_(lapsed)))


def _need_not_outlast_a_crash(connection: Connection) -> None:
    """So that a request does not wait for the disk."""
    connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
