"""Locks by name, which servers that share a PostgreSQL database take against each other."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from sqlalchemy import BigInteger, ColumnElement, Connection, Engine, func, literal, select
from sqlalchemy.exc import SQLAlchemyError

from gpupool.protocol.events import TaskError

T = TypeVar("T")


def exclusive(connection: Connection, name: str) -> None:
    """Waits for the other writers that hold the name, and holds it until this transaction ends.

    Call it before a read that decides what is written. SQLite has only one writer at a time anyway.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_number(name))))


class Office:
    """A lock that lasts as long as its holder's connection, which must be used within every `lease` seconds.

    So a holder that is killed loses it at once, and one that is frozen or cut off, after the lease.
    """

    def __init__(self, engine: Engine, name: str, lease: float) -> None:
        self._engine = engine.execution_options(isolation_level="AUTOCOMMIT")
        self._number = _number(name)
        self._lease = lease
        self._thread = ThreadPoolExecutor(1, "database-lock")
        self._connection: Connection | None = None  # while it is held
        self._term: int | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._thread.submit(self._leave)
            await asyncio.to_thread(self._thread.shutdown)

    async def hold(self) -> int | None:
        """Takes it, or keeps it. Gives a number that is higher for each taking, or None if another has it.

        Raises `TaskError` if the database is out of reach.
        """
        return await self._run(self._hold)

    async def leave(self) -> None:
        await self._run(self._leave)

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _hold(self) -> int | None:
        try:
            if self._connection:
                self._connection.execute(select(1))
                return self._term
            self._connection = connection = self._engine.connect()
            if not connection.scalar(select(func.pg_try_advisory_lock(self._number))):
                self._connection = None
                connection.close()
                return None
            timeout = func.set_config("idle_session_timeout", str(round(self._lease * 1000)), False)
            # After a crash, the id of a transaction that wrote nothing is given out again.
            written = func.pg_logical_emit_message(True, "gpupool", "term")
            self._term = int(connection.execute(select(func.txid_current(), timeout, written)).scalar_one())
            return self._term
        except SQLAlchemyError as error:
            self._leave()
            raise TaskError("unavailable", "The database does not answer.") from error

    def _leave(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.invalidate()  # back in the pool, it would keep the lock
            connection.close()


def _number(name: str) -> ColumnElement[int]:
    digest = hashlib.sha256(f"gpupool {name}".encode()).digest()
    return literal(int.from_bytes(digest[:8], signed=True), BigInteger)
