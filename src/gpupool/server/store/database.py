"""Opens the server's database, and runs transactions on it away from the event loop."""

import asyncio
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from gpupool.errors import GpupoolError
from gpupool.protocol.events import TaskError
from gpupool.server.store import migrations, sqlite

T = TypeVar("T")

PATIENCE = 5.0  # seconds that a transaction waits for its turn, and again for a lock
_THREADS = 4  # of readers, and of writers where the database takes several at once
_POSTGRESQL_DISK_FULL = "53100"
_FORMS = "Give --database-url as sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"
_DAMAGED = "it is damaged, or is not a database. Restore it from a backup, or move it away to start afresh"


class DatabaseError(GpupoolError):
    """The database cannot be opened."""


def sqlite_url(path: Path) -> URL:
    """Safe for any path, also one that holds `?` or `%`."""
    return URL.create("sqlite", database=str(path))


class Database:
    """A call that is cancelled once its transaction has begun may still commit."""

    def __init__(self, engine: Engine, patience: float) -> None:
        self.engine = engine
        self._writing = engine.execution_options(**{sqlite.WRITES: True})
        self._patience = patience
        # Apart, so that writers which wait for a lock hold up no reader.
        self._readers = ThreadPoolExecutor(_THREADS, "database-read")
        self._writers = ThreadPoolExecutor(1 if engine.name == "sqlite" else _THREADS, "database-write")

    async def read(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` in one transaction. Raises `TaskError` if the database is out of reach."""
        return await self._run(self._readers, self.engine, work)

    async def write(self, work: Callable[[Connection], T]) -> T:
        """Returns once the commit is on the disk. Raises `TaskError` if the database is full or locked."""
        return await self._run(self._writers, self._writing, work)

    async def _run(self, threads: ThreadPoolExecutor, engine: Engine, work: Callable[[Connection], T]) -> T:
        deadline = time.monotonic() + self._patience

        def transact() -> T:
            if time.monotonic() > deadline:
                raise _unavailable("too many transactions wait for it")
            try:
                with engine.begin() as connection:
                    return work(connection)
            except OperationalError as error:
                code = _sqlite_code(error)
                if code == sqlite3.SQLITE_ERROR:  # a mistake in the statement
                    raise
                if (
                    code == sqlite3.SQLITE_FULL
                    or getattr(error.orig, "sqlstate", "") == _POSTGRESQL_DISK_FULL
                ):
                    raise disk_full() from error
                # PostgreSQL's own words would tell a client its address and user.
                raise _unavailable(_cause(error) if code else "it does not answer") from error

        return await asyncio.get_running_loop().run_in_executor(threads, transact)

    def close(self) -> None:
        """Waits for the transactions that have begun."""
        self._writers.shutdown()
        self._readers.shutdown()
        self.engine.dispose()


@asynccontextmanager
async def open_database(url: str | URL, patience: float = PATIENCE) -> AsyncIterator[Database]:
    """Creates or migrates its tables. Raises `DatabaseError`, and changes nothing, if it cannot be used."""
    database = Database(_engine(url), patience)
    try:
        await asyncio.to_thread(_prepare, database.engine, patience)
        yield database
    finally:
        await asyncio.to_thread(database.close)


def _engine(text: str | URL) -> Engine:
    try:
        url = make_url(text)
        backend, is_async = url.get_backend_name(), url.get_dialect().is_async
    except (ArgumentError, ValueError):  # the text is not repeated, since it may hold a password
        raise DatabaseError(f"The database's URL cannot be read. {_FORMS}") from None
    if backend not in ("sqlite", "postgresql") or is_async:
        raise DatabaseError(f"gpupool cannot use a {url.drivername} database. {_FORMS}")
    if backend == "sqlite":
        if not url.database or url.database == ":memory:" or url.host or url.query:
            raise DatabaseError(f"An SQLite URL must name a file, and nothing else. {_FORMS}")
        url = url.set(database=os.path.expanduser(url.database))  # noqa: PTH111 (Path's raises on ~nobody)
    try:
        # Parameters are hidden because an error would otherwise put a job's prompt in the log.
        return create_engine(url, hide_parameters=True, pool_size=2 * _THREADS, pool_pre_ping=True)
    except ImportError as error:
        missing = error.name or url.get_driver_name()
        raise DatabaseError(f"The database's driver is missing. Install the package {missing}") from None
    except ArgumentError:
        raise DatabaseError(f"The database's URL cannot be read. {_FORMS}") from None


def _prepare(engine: Engine, patience: float) -> None:
    is_file = engine.name == "sqlite"
    try:
        if is_file:
            sqlite.configure(engine, patience)
        with engine.connect() as connection:
            problem = _DAMAGED if is_file and not sqlite.is_sound(connection) else None
            problem = problem or migrations.obstacle(connection)
        if problem is None:
            if is_file:
                sqlite.adopt(engine)
            with engine.execution_options(**{sqlite.WRITES: True}).begin() as connection:
                migrations.upgrade(connection)
            return
    except (DBAPIError, sqlite3.Error, OSError) as error:
        damaged = _sqlite_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        problem = _DAMAGED if damaged else f"{_cause(error)}. Put that right, or change --database-url"
    name = engine.url.database if is_file else engine.url.set(query={})  # printing hides its password
    raise DatabaseError(f"Cannot use the database {name}: {problem}")


def _sqlite_code(error: Exception) -> int:
    """The primary result code, or 0 for an error that is not SQLite's."""
    return int(getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)) & 0xFF


def _cause(error: Exception) -> str:
    return " ".join(str(getattr(error, "orig", error)).split())


def disk_full() -> TaskError:
    return TaskError("storage_full", "The server's disk is full. Ask the admin to make room, then try again.")


def _unavailable(cause: str) -> TaskError:
    return TaskError("unavailable", f"The server cannot use its database now: {cause}. Try again.")
