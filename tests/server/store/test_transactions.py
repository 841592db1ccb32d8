"""What holds on SQLite and on PostgreSQL alike."""

import asyncio
import threading

import pytest
from sqlalchemy import insert, inspect, select, text, update
from sqlalchemy.exc import DBAPIError, IntegrityError

from gpupool.server import audit
from gpupool.server.store import migrations, schema
from gpupool.server.store.database import engine_for, open_database
from gpupool.server.store.locks import exclusive
from tests.server.store.locks import locked
from tests.server.store.test_database import count, note, refusal


@pytest.fixture
async def db(database_url):
    async with open_database(database_url, patience=0.2) as db:
        yield db


def outside(url, work):
    engine = engine_for(url)
    with engine.begin() as connection:
        result = work(connection)
    engine.dispose()
    return result


def tables(connection):
    return inspect(connection).get_table_names()


async def test_a_transaction_that_raises_leaves_nothing(db):
    def fail(connection):
        note(connection)
        raise LookupError

    with pytest.raises(LookupError):
        await db.write(fail)
    assert await db.read(count) == 0


async def test_a_read_sees_one_moment(db):
    def read_twice(connection):
        before = count(connection)
        db.transact(note, writes=True)
        return before, count(connection)

    assert await db.read(read_twice) == (0, 0)
    assert await db.read(count) == 1


async def test_writers_that_read_first_neither_deadlock_nor_lose_an_update(database_url):
    def increase(connection):
        exclusive(connection, "the count")
        seen = connection.scalar(select(schema.audit.c.at))
        connection.execute(update(schema.audit).values(at=seen + 1))

    async with open_database(database_url, 60) as one, open_database(database_url, 60) as other:
        await one.write(lambda c: c.execute(insert(schema.audit).values(at=0, action="", subject="")))
        await asyncio.gather(*(db.write(increase) for _ in range(40) for db in (one, other)))
        assert await one.read(lambda connection: connection.scalar(select(schema.audit.c.at))) == 80


async def test_a_lock_refuses_writers_and_lets_readers_by(db, database_url):
    with locked(database_url if db.shared else database_url.database):
        failures = await asyncio.gather(*(db.write(note) for _ in range(20)), return_exceptions=True)
        assert await db.read(count) == 0
    assert {error.failure.code for error in failures} == {"unavailable"}
    assert "too many" in str(failures[-1])  # it did not wait out the lock once for each writer before it
    await db.write(note)


async def test_a_mistake_is_no_outage_and_shows_no_values(db):
    with pytest.raises(DBAPIError):
        await db.read(lambda connection: connection.execute(text("SELECT * FROM nowhere")))
    with pytest.raises(IntegrityError) as raised:
        await db.write(lambda connection: audit.record(connection, None, "a private prompt"))
    assert "private" not in str(raised.value)


async def test_closing_waits_for_a_transaction_whose_caller_left(database_url):
    begun, go_on = threading.Event(), threading.Event()

    def slow(connection):
        begun.set()
        go_on.wait()
        note(connection)

    async with open_database(database_url) as db:
        writing = asyncio.create_task(db.write(slow))
        await asyncio.to_thread(begun.wait)
        writing.cancel()
        asyncio.get_running_loop().call_soon(go_on.set)
    assert outside(database_url, count) == 1


async def test_a_migration_that_fails_applies_nothing(database_url, monkeypatch):
    upgrade = migrations.upgrade

    def fail_at_the_end(connection):
        upgrade(connection)
        connection.execute(text("DROP TABLE nowhere"))

    monkeypatch.setattr(migrations, "upgrade", fail_at_the_end)
    assert "nowhere" in await refusal(database_url)
    assert outside(database_url, tables) == []


async def test_another_programs_and_a_newer_releases_tables_are_left_alone(database_url):
    version = migrations.VERSION_TABLE
    outside(database_url, lambda c: c.execute(text("CREATE TABLE recipes (name text)")))
    assert "another program" in await refusal(database_url)
    outside(
        database_url, lambda c: c.execute(text(f"CREATE TABLE {version} AS SELECT '9999' AS version_num"))
    )
    assert "Upgrade gpupool" in await refusal(database_url)
    assert sorted(outside(database_url, tables)) == [version, "recipes"]
