"""Counts usage in memory, and writes it to the database in batches."""

import asyncio
import uuid
from collections import Counter
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, update

from gpupool.server.store.database import Database
from gpupool.server.store.schema import api_keys, usage, usage_receipts
from gpupool.server.store.upsert import upsert

COUNTS = ("requests", "prompt_tokens", "completion_tokens")


class Account(NamedTuple):
    """The primary key of a row of usage."""

    minute: int
    key_id: str
    user_id: str
    model: str
    worker_id: str


class Amounts(NamedTuple):
    worker_name: str = ""  # empty if not known
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Batch(NamedTuple):
    id: str
    rows: dict[Account, Amounts]
    tokens: Counter[str]  # by key


class Ledger:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._pending: dict[Account, Amounts] = {}
        self._stored: dict[str, int] = {}  # tokens, for each key with a budget, as last read
        self.unwritten: Counter[str] = Counter()  # tokens by key: those pending, and those being written
        self._one_flush = asyncio.Lock()
        self._batch: _Batch | None = None  # until it is known to be written
        self._receipt = ""  # the id of the batch before it

    def add(self, account: Account, amounts: Amounts) -> None:
        self._merge(account, amounts)
        self.unwritten[account.key_id] += amounts.prompt_tokens + amounts.completion_tokens

    def spent(self, key_id: str) -> int:
        """The tokens of every finished task of a key that has a budget."""
        return self._stored.get(key_id, 0) + self.unwritten[key_id]

    async def flush(self) -> None:
        """Raises `TaskError`, and keeps the batch for the next time, if it cannot be written."""
        await asyncio.shield(self._flush())  # cut short, it could not tell whether the batch had committed

    async def _flush(self) -> None:
        async with self._one_flush:
            if self._batch:
                await self._write(self._batch)
            if self._pending:
                self._batch, self._pending = (
                    _Batch(uuid.uuid4().hex, self._pending, self.unwritten.copy()),
                    {},
                )
                await self._write(self._batch)
            else:
                self._stored = await self._db.read(_spent)

    async def _write(self, batch: _Batch) -> None:
        self._stored = await self._db.write(partial(_write, batch, self._receipt))
        self.unwritten -= batch.tokens
        self._batch, self._receipt = None, batch.id

    def _merge(self, account: Account, more: Amounts) -> None:
        known = self._pending.get(account, Amounts())
        self._pending[account] = Amounts(
            more.worker_name or known.worker_name,
            known.requests + more.requests,
            known.prompt_tokens + more.prompt_tokens,
            known.completion_tokens + more.completion_tokens,
        )


def _write(batch: _Batch, earlier: str, connection: Connection) -> dict[str, int]:
    """Rows are taken in order, so that servers which share a database cannot deadlock."""
    receipt = upsert(connection, usage_receipts).values(id=batch.id).on_conflict_do_nothing()
    if not connection.scalar(receipt.returning(usage_receipts.c.id)):
        return _spent(connection)
    connection.execute(delete(usage_receipts).filter_by(id=earlier))
    new = upsert(connection, usage)
    sums = {count: usage.c[count] + new.excluded[count] for count in COUNTS}
    rows = [account._asdict() | amounts._asdict() for account, amounts in sorted(batch.rows.items())]
    connection.execute(new.on_conflict_do_update(index_elements=Account._fields, set_=sums), rows)
    for key_id, count in sorted(batch.tokens.items()):
        key = update(api_keys).where(api_keys.c.id == key_id)
        connection.execute(key.values(tokens_used=api_keys.c.tokens_used + count))
    return _spent(connection)


def _spent(connection: Connection) -> dict[str, int]:
    budgeted = select(api_keys.c.id, api_keys.c.tokens_used).where(api_keys.c.token_budget.is_not(None))
    return {row.id: row.tokens_used for row in connection.execute(budgeted)}
