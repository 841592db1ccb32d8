"""Counts usage in memory, and writes it to the database in batches."""

import asyncio
from collections import Counter
from typing import NamedTuple

from sqlalchemy import Connection, select, update

from gpupool.protocol.events import TaskError
from gpupool.server.store.database import Database
from gpupool.server.store.schema import api_keys, usage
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


class Ledger:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._pending: dict[Account, Amounts] = {}
        self._stored: dict[str, int] = {}  # tokens, for each key with a budget, as last read
        self.unwritten: Counter[str] = Counter()  # tokens by key: those pending, and those being written
        self._one_flush = asyncio.Lock()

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
            batch, self._pending = self._pending, {}
            if not batch:
                self._stored = await self._db.read(_spent)
                return
            tokens = self.unwritten.copy()
            try:
                self._stored = await self._db.write(lambda connection: _write(connection, batch, tokens))
            except TaskError:
                for account, amounts in batch.items():
                    self._merge(account, amounts)
                raise
            self.unwritten -= tokens

    def _merge(self, account: Account, more: Amounts) -> None:
        known = self._pending.get(account, Amounts())
        self._pending[account] = Amounts(
            more.worker_name or known.worker_name,
            known.requests + more.requests,
            known.prompt_tokens + more.prompt_tokens,
            known.completion_tokens + more.completion_tokens,
        )


def _write(connection: Connection, batch: dict[Account, Amounts], tokens: Counter[str]) -> dict[str, int]:
    """Rows are taken in order, so that servers which share a database cannot deadlock."""
    new = upsert(connection, usage)
    sums = {count: usage.c[count] + new.excluded[count] for count in COUNTS}
    rows = [account._asdict() | amounts._asdict() for account, amounts in sorted(batch.items())]
    connection.execute(new.on_conflict_do_update(index_elements=Account._fields, set_=sums), rows)
    for key_id, count in sorted(tokens.items()):
        key = update(api_keys).where(api_keys.c.id == key_id)
        connection.execute(key.values(tokens_used=api_keys.c.tokens_used + count))
    return _spent(connection)


def _spent(connection: Connection) -> dict[str, int]:
    budgeted = select(api_keys.c.id, api_keys.c.tokens_used).where(api_keys.c.token_budget.is_not(None))
    return {row.id: row.tokens_used for row in connection.execute(budgeted)}
