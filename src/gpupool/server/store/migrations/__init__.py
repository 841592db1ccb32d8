"""Brings a database's tables up to this release, through the revisions in `versions`."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, inspect

VERSION_TABLE = "gpupool_version"

_one_at_a_time = threading.Lock()  # Alembic's `op` and `context` are globals


def alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def revisions() -> set[str]:
    """Those that this release knows."""
    return {script.revision for script in ScriptDirectory.from_config(alembic_config()).walk_revisions()}


def applied(connection: Connection) -> set[str]:
    """The database's latest revision, if it has any."""
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    return set(context.get_current_heads())


def obstacle(connection: Connection) -> str | None:
    """Why this release must leave the database alone, and what to do about it. It only reads."""
    found = applied(connection)
    if found - revisions():
        return "a newer release of gpupool wrote it. Upgrade gpupool"
    if not found and inspect(connection).get_table_names():
        return "it holds another program's tables. Name an empty database with --database-url"
    return None


def upgrade(connection: Connection, revision: str = "head") -> None:
    """Runs in the connection's transaction, so either every revision applies or none does."""
    config = alembic_config()
    config.attributes["connection"] = connection
    with _one_at_a_time:
        command.upgrade(config, revision)
