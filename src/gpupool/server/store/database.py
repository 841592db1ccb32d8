"""Opens the server's database, and runs transactions on it away from the event loop."""

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as NoConnection

from gpupool.errors import GpupoolError
from gpupool.host.installation import extra_advice
from gpupool.protocol.events import TaskError
from gpupool.server.store import migrations, sqlite
from gpupool.server.store.locks import exclusive

T = TypeVar("T")

PATIENCE = 5.0  # seconds that a transaction waits for its turn, and again for a lock
_THREADS = 4  # of readers, and of writers where the database takes several at once
_POSTGRESQL_DISK_FULL, _POSTGRESQL_DEADLOCK, _POSTGRESQL_LOCKED = "53100", "40P01", "55P03"
_POSTGRESQL_READ_ONLY = "25006"  # as a standby is, until it has been promoted
_FORMS = "Give --database-url as sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"
_KNOCK_SECONDS = 0.25
_SILENT = "it does not answer"
_CROWDED = "too many transactions wait for it"
_MEND = "Put that right, or change --database-url"
_DAMAGED = "it is damaged, or is not a database. Restore it from a backup, or move it away to start afresh"


class DatabaseError(GpupoolError):
    """The database cannot be opened."""


def sqlite_url(path: Path) -> URL:
    """Safe for any path, also one that holds `?` or `%`."""
    return URL.create("sqlite", database=str(path))


class Database:
    """A write that has begun may still commit if it is cancelled, or if its connection is lost."""

    def __init__(self, engine: Engine, patience: float) -> None:
        self.engine = engine
        self.shared = engine.name == "postgresql"  # other servers may use it too
        # A read sees one moment, as it does in SQLite.
        self._reading = engine.execution_options(isolation_level="REPEATABLE READ") if self.shared else engine
        self._writing = engine.execution_options(**{sqlite.WRITES: True})
        self._patience = patience
        self._away = False
        self._knocking = threading.Lock()
        # Apart, so that writers which wait for a lock hold up no reader.
        self._readers = ThreadPoolExecutor(_THREADS, "database-read")
        self._writers = ThreadPoolExecutor(_THREADS if self.shared else 1, "database-write")

    async def read(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` in one transaction. Raises `TaskError` if the database is out of reach."""
        return await self._run(self._readers, work, writes=False)

    async def write(self, work: Callable[[Connection], T]) -> T:
        """Returns once the commit is on the disk. Raises `TaskError` if the database is full or locked."""
        return await self._run(self._writers, work, writes=True)

    def transact(self, work: Callable[[Connection], T], *, writes: bool = False) -> T:
        """Either of those, for a caller that has a thread of its own. After a deadlock, `work` runs again."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                with (
                    self._connect(self._writing if writes else self._reading) as connection,
                    connection.begin(),
                ):
                    return work(connection)
            except NoConnection:
                raise _unavailable(_CROWDED) from None
            except DBAPIError as error:
                if (
                    getattr(error.orig, "sqlstate", "") == _POSTGRESQL_DEADLOCK
                    and time.monotonic() < deadline
                ):
                    continue
                if failure := _failure(error):
                    self._away = self._away or _SILENT in str(failure)
                    raise failure from error
                raise

    def _connect(self, engine: Engine) -> Connection:
        """While the database is away only one thread waits for it, so that the others are soon refused."""
        if not self._away:
            return engine.connect()
        if not self._knocking.acquire(timeout=_KNOCK_SECONDS):
            raise _unavailable(_SILENT)
        try:
            connection, self._away = engine.connect(), False
            return connection
        finally:
            self._knocking.release()

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[Connection], T], *, writes: bool) -> T:
        deadline = time.monotonic() + self._patience

        def in_its_turn() -> T:
            if time.monotonic() > deadline:
                raise _unavailable(_CROWDED)
            return self.transact(work, writes=writes)

        return await asyncio.get_running_loop().run_in_executor(threads, in_its_turn)

    def close(self) -> None:
        """Waits for the transactions that have begun."""
        self._writers.shutdown()
        self._readers.shutdown()
        self.engine.dispose()


@asynccontextmanager
async def open_database(url: str | URL, patience: float = PATIENCE) -> AsyncIterator[Database]:
    """Creates or migrates its tables. Raises `DatabaseError`, and changes nothing, if it cannot be used."""
    database = Database(engine_for(url, patience), patience)
    try:
        await asyncio.to_thread(_prepare, database.engine)
        yield database
    finally:
        await asyncio.to_thread(database.close)


def parse_url(text: str | URL) -> URL:
    """Raises `DatabaseError`."""
    try:
        url = make_url(text)
        url = url.set(drivername="postgresql") if url.drivername == "postgres" else url  # libpq takes both
        backend, is_async = url.get_backend_name(), url.get_dialect().is_async
    except (ArgumentError, ValueError):  # the text is not repeated, since it may hold a password
        raise DatabaseError(f"The database's URL cannot be read. {_FORMS}") from None
    if backend not in ("sqlite", "postgresql") or is_async:
        raise DatabaseError(f"gpupool cannot use a {url.drivername} database. {_FORMS}")
    if backend == "sqlite":
        if not url.database or url.database == ":memory:" or url.host or url.query:
            raise DatabaseError(f"An SQLite URL must name a file, and nothing else. {_FORMS}")
        return url.set(database=os.path.expanduser(url.database))  # noqa: PTH111 (Path's raises on ~nobody)
    return url.set(drivername="postgresql+psycopg")


def name_of(url: URL) -> str:
    """Its path, or its URL without the password."""
    is_file = url.get_backend_name() == "sqlite"
    return str(url.database if is_file else url.set(drivername="postgresql", query={}))


def engine_for(text: str | URL, patience: float = PATIENCE) -> Engine:
    """It creates an SQLite file that is missing, but no table. Raises `DatabaseError`."""
    url = parse_url(text)
    try:
        # Parameters are hidden because an error would otherwise put a job's prompt in the log.
        engine = create_engine(
            url, hide_parameters=True, pool_size=2 * _THREADS, pool_timeout=PATIENCE, pool_pre_ping=True
        )
        if engine.name == "sqlite":
            sqlite.configure(engine, patience)
        else:
            from gpupool.server.store import postgres

            postgres.configure(engine, patience)
    except ImportError:
        raise DatabaseError(f"PostgreSQL needs the package psycopg: {extra_advice('scale')}") from None
    except ArgumentError:
        raise DatabaseError(f"The database's URL cannot be read. {_FORMS}") from None
    except OSError as error:
        raise _unusable(url, f"{cause_of(error)}. {_MEND}") from None
    return engine


def _prepare(engine: Engine) -> None:
    is_file = engine.name == "sqlite"
    try:
        with engine.connect() as connection:
            problem = _unfit(connection) or migrations.obstacle(connection)
        if problem is None:
            if is_file:
                sqlite.adopt(engine)
            with engine.execution_options(**{sqlite.WRITES: True}).begin() as connection:
                _take_turn(connection)
                migrations.upgrade(connection)
            return
    except (DBAPIError, sqlite3.Error, OSError) as error:
        damaged = _sqlite_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        problem = _DAMAGED if damaged else f"{cause_of(error)}. {_MEND}"
    raise _unusable(engine.url, problem)


def _unfit(connection: Connection) -> str | None:
    if connection.dialect.name == "sqlite":
        return None if sqlite.is_sound(connection) else _DAMAGED
    from gpupool.server.store import postgres

    _take_turn(connection)
    return postgres.obstacle(connection)


def _take_turn(connection: Connection) -> None:
    """Replicas may start together, and one's migration may be long."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(
            "SET LOCAL lock_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '60s'"
        )
        exclusive(connection, "tables")


def _unusable(url: URL, problem: str) -> DatabaseError:
    return DatabaseError(f"Cannot use the database {name_of(url)}: {problem}")


def _failure(error: DBAPIError) -> TaskError | None:
    """What a client is told. None for a mistake in the statement."""
    code, state = _sqlite_code(error), getattr(error.orig, "sqlstate", None)
    if code == sqlite3.SQLITE_FULL or state == _POSTGRESQL_DISK_FULL:
        return disk_full()
    if code:
        is_outage = isinstance(error, OperationalError) and code != sqlite3.SQLITE_ERROR
        return _unavailable(cause_of(error)) if is_outage else None
    # PostgreSQL's own words would tell a client its address and user.
    if state in (_POSTGRESQL_LOCKED, _POSTGRESQL_DEADLOCK):
        return _unavailable("it is locked")
    if state == _POSTGRESQL_READ_ONLY:
        return _unavailable("it takes no writes")
    if isinstance(error, OperationalError) or error.connection_invalidated:
        return _unavailable(_SILENT)
    return None


def _sqlite_code(error: Exception) -> int:
    """The primary result code, or 0 for an error that is not SQLite's."""
    return int(getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)) & 0xFF


def cause_of(error: Exception) -> str:
    return " ".join(str(getattr(error, "orig", error)).split())


def disk_full() -> TaskError:
    return TaskError("storage_full", "The server's disk is full. Ask the admin to make room, then try again.")


def _unavailable(cause: str) -> TaskError:
    return TaskError("unavailable", f"The server cannot use its database now: {cause}. Try again.")
