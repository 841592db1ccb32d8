"""All that is particular to SQLite: its file, its pragmas and its locks."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, Engine, event

WRITES = "gpupool_writes"  # the execution option that marks a transaction as a writer


def configure(engine: Engine, patience: float) -> None:
    """Creates the file, for its owner's eyes only, and sets up each connection."""
    path = _path(engine)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):  # opening and closing it would drop this process's locks on it
        path.touch(mode=0o600, exist_ok=False)

    @event.listens_for(engine, "connect")
    def connect(driver: sqlite3.Connection, _: object) -> None:
        driver.isolation_level = None  # the driver's own BEGIN would leave reads and DDL outside
        driver.execute(f"PRAGMA busy_timeout = {round(patience * 1000)}")
        driver.execute("PRAGMA synchronous = FULL")
        driver.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
        driver.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that asks for the write lock only after reading fails at once if another wrote since.
        writes = connection.get_execution_options().get(WRITES)
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


def is_sound(connection: Connection) -> bool:
    return bool(connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() == "ok")


def adopt(engine: Engine) -> None:
    """The settings that change the file itself, for once it is known to be ours."""
    for suffix in ("", "-wal", "-shm"):  # the log's files, where made later, take the database's mode
        with suppress(FileNotFoundError):
            Path(f"{_path(engine).resolve()}{suffix}").chmod(0o600)
    with engine.connect() as connection:
        connection.connection.cursor().execute("PRAGMA journal_mode = WAL")  # outside any transaction


def _path(engine: Engine) -> Path:
    return Path(engine.url.database or "")
