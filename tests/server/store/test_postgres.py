"""PostgreSQL when it is away, frozen or unfit, and the lock that one replica holds against the others."""

import asyncio
import threading
import time
from functools import partial

import psycopg
import pytest
from sqlalchemy import text

from gpupool.protocol.events import TaskError
from gpupool.server.store import postgres as connections
from gpupool.server.store.database import open_database
from gpupool.server.store.locks import Office, exclusive
from tests.server.jobs.calls import eventually
from tests.server.store.test_database import count, note, refusal


@pytest.fixture
async def db(postgres, monkeypatch):
    monkeypatch.setattr(connections, "_QUIET", 0.1)
    async with open_database(postgres.new_database() + "?connect_timeout=2") as db:
        yield db


async def failure_of(work):
    with pytest.raises(TaskError) as raised:
        await work
    return raised.value.failure


async def test_an_outage_is_unavailable_names_no_address_and_loses_nothing(db, postgres):
    await db.write(note)
    postgres.kill()
    for failure in [await failure_of(db.read(count)), await failure_of(db.write(note))]:
        assert (failure.code, str(postgres.port) in failure.message) == ("unavailable", False)
    postgres.start()
    await db.write(note)
    assert await db.read(count) == 2


async def test_a_slow_statement_is_waited_for_but_a_frozen_server_is_not(db, postgres):
    def freeze_and_write(connection):
        postgres.freeze()
        note(connection)

    await db.read(lambda connection: connection.execute(text("SELECT pg_sleep(0.6)")))
    assert (await failure_of(db.write(freeze_and_write))).code == "unavailable"
    postgres.thaw()
    assert await db.read(count) == 0


async def test_both_sides_of_a_deadlock_commit(db):
    meeting, tries = threading.Barrier(2), []

    def cross(first, second, connection):
        connection.execute(text("SET LOCAL deadlock_timeout = 20"))
        exclusive(connection, first)
        tries.append(first)
        if len(tries) <= 2:
            meeting.wait(30)
        exclusive(connection, second)
        note(connection)

    await asyncio.gather(db.write(partial(cross, "a", "b")), db.write(partial(cross, "b", "a")))
    assert (await db.read(count), len(tries) > 2) == (2, True)


async def test_a_replica_that_stalls_in_a_transaction_loses_its_locks(postgres, monkeypatch):
    holding, go_on = threading.Event(), threading.Event()

    def stall(connection):
        exclusive(connection, "it")
        holding.set()
        go_on.wait(30)
        note(connection)

    async with open_database(url := postgres.new_database(), 60) as other:
        monkeypatch.setattr(connections, "_ABANDONED_MILLISECONDS", 500)
        async with open_database(url) as db:
            stalled = asyncio.create_task(db.write(stall))
            await asyncio.to_thread(holding.wait)
            await other.write(lambda connection: exclusive(connection, "it"))
            go_on.set()
            assert (await failure_of(stalled)).code == "unavailable"


async def test_replicas_may_start_together_and_their_commits_wait_for_the_disk(postgres):
    async def start():
        async with open_database(url) as db:
            return await db.read(lambda connection: connection.scalar(text("SHOW synchronous_commit")))

    url = postgres.new_database().replace("postgresql:", "postgres:") + "?options=-csynchronous_commit%3Doff"
    assert await asyncio.gather(start(), start(), start()) == ["on"] * 3


async def test_a_database_that_will_not_do_is_named_without_its_password(postgres):
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as admin:
        admin.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    for name, words in ("latin", "LATIN1"), ("missing", "does not exist"):
        message = await refusal(postgres.url(name).replace("@", ":hunter2@"))
        assert (words in message, name in message, "hunter2" in message) == (True, True, False)


async def test_an_office_has_one_holder_until_that_leaves_or_falls_silent(db):
    quiet, other = Office(db.engine, "it", lease=0.3), Office(db.engine, "it", lease=60)
    async with quiet.opened(), other.opened():
        first = await other.hold()
        assert (await quiet.hold(), await other.hold()) == (None, first)
        await other.leave()
        began = time.monotonic()
        second = await eventually(quiet.hold, bool)
        assert first < second < await eventually(other.hold, bool)
        assert time.monotonic() - began >= 0.3
        assert (await failure_of(quiet.hold())).code == "unavailable"
        assert await quiet.hold() is None
