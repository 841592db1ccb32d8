"""The revisions build exactly the tables that the code uses, on SQLite and on PostgreSQL."""

import importlib
import pkgutil

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

import gpupool.server
from gpupool.server.store import migrations
from gpupool.server.store.database import open_database
from gpupool.server.store.schema import metadata


@pytest.fixture(autouse=True, scope="module")
def every_table():
    """A table joins the metadata when its module is imported."""
    for module in pkgutil.walk_packages(gpupool.server.__path__, "gpupool.server."):
        if not module.name.endswith(".migrations.env"):
            importlib.import_module(module.name)


async def test_the_revisions_build_what_the_metadata_describes(database_url):
    def compare(connection):
        options = {"version_table": migrations.VERSION_TABLE, "compare_server_default": True}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
        for name, table in metadata.tables.items():  # Alembic does not compare these
            built = inspect(connection).get_pk_constraint(name)
            assert built["constrained_columns"] == table.primary_key.columns.keys()

    async with open_database(database_url) as db:
        await db.read(compare)


def empty(connection):
    for name in inspect(connection).get_table_names():
        connection.exec_driver_sql(f"DROP TABLE {name}")


async def test_a_database_of_any_earlier_revision_is_brought_up_with_its_rows(database_url, monkeypatch):
    scripts = ScriptDirectory.from_config(migrations.alembic_config())
    upgrade = command.upgrade
    for script in scripts.walk_revisions():
        with monkeypatch.context() as patch:
            patch.setattr(command, "upgrade", lambda config, _, to=script.revision: upgrade(config, to))
            async with open_database(database_url) as db:
                await db.write(lambda c: c.exec_driver_sql("INSERT INTO audit VALUES (7, 0, '', '')"))
        async with open_database(database_url) as db:
            tables = await db.read(lambda connection: inspect(connection).get_table_names())
            assert set(tables) == {*metadata.tables, migrations.VERSION_TABLE}
            assert await db.read(lambda c: c.exec_driver_sql("SELECT id FROM audit").scalar()) == 7
            await db.write(empty)
