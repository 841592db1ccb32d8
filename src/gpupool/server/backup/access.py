"""One long transaction on a whole database, whose tables are taken as they are, at any revision."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import JSON, URL, Connection, Engine, MetaData, Table, event
from sqlalchemy.exc import DBAPIError

from gpupool.server.backup.archive import BackupError
from gpupool.server.store import migrations, sqlite
from gpupool.server.store.database import cause_of, engine_for, name_of


@contextmanager
def opened(url: str | URL) -> Iterator[Engine]:
    """Neither migrates it, nor changes its settings."""
    engine = engine_for(url)
    try:
        yield engine
    except (DBAPIError, sqlite3.Error) as error:
        raise refusal(engine, f"{cause_of(error)}. Put that right, or name another") from None
    finally:
        engine.dispose()


def refusal(engine: Engine, problem: str) -> BackupError:
    return BackupError(f"Cannot use the database {name_of(engine.url)}: {problem}")


@contextmanager
def transaction(engine: Engine, *, writes: bool) -> Iterator[Connection]:
    """It sees one moment throughout, and a reader holds up no server."""
    options: dict[str, Any] = {sqlite.WRITES: writes}
    if engine.name == "postgresql":
        options = {"isolation_level": "REPEATABLE READ", "postgresql_readonly": not writes}
    with engine.execution_options(**options).begin() as connection:
        if engine.name == "postgresql":
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        yield connection


def tables_of(connection: Connection) -> dict[str, Table]:
    """Each comes after those that it refers to."""
    found = MetaData()

    @event.listens_for(found, "column_reflect")
    def keep_nulls(_: object, __: object, column: dict[str, Any]) -> None:
        if isinstance(column["type"], JSON):
            column["type"] = JSON(none_as_null=True)

    found.reflect(connection)
    return {str(table.name): table for table in found.sorted_tables if table.name != migrations.VERSION_TABLE}
