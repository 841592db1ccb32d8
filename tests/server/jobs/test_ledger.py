"""The SQL of the queue: one result for each job, whichever server writes when."""

import asyncio
import sqlite3
import time
from dataclasses import replace
from functools import partial

import pytest
from sqlalchemy import event, insert, select

from gpupool.api.service import Caller
from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from gpupool.server.jobs import forecast, ledger
from gpupool.server.jobs.ledger import Ending, Queue
from gpupool.server.jobs.tables import jobs
from gpupool.server.store.database import open_database, sqlite_url

QUEUE = Queue("queue", "key", "batch", "model")


@pytest.fixture
async def db(database_url):
    async with open_database(database_url) as db:
        yield db


async def fill(db, count):
    def write(connection):
        common = ledger.new_job(QUEUE, "llm", Caller("key")) | {"seed": 0, "input_bytes": 5}
        connection.execute(insert(jobs).values(common), [{"id": f"job{n}"} for n in range(count)])
        ledger.count_in(connection, QUEUE, count, 5 * count, Limits())

    await db.write(write)


async def claim(db, now, count=1):
    def write(connection):
        chosen = {seq: QUEUE for _, seq in ledger.peek(connection, QUEUE, count)}
        return ledger.claim(connection, chosen, now, lease=10)

    return await db.write(write)


async def finish(db, held, result):
    return await db.write(lambda c: ledger.end(c, [(ledger.held(held), Ending("completed", result))], 99))


async def rows(db):
    return await db.read(lambda connection: connection.execute(select(jobs).order_by(jobs.c.seq)).all())


async def test_no_write_of_a_stale_attempt_counts(db):
    async def all_refused():
        before = await rows(db)
        assert not await finish(db, stale, b"stale")
        assert not await db.write(lambda c: ledger.renew(c, [stale], 500))
        await db.write(lambda c: ledger.assign(c, stale, "worker", "region"))
        await db.write(lambda c: ledger.release(c, stale, ["boot"]))
        assert await rows(db) == before

    await fill(db, 1)
    [stale] = await claim(db, now=0)
    assert not await db.write(lambda c: ledger.reap(c, 9))
    assert await db.write(lambda c: ledger.reap(c, 11))
    await all_refused()
    [fresh] = await claim(db, now=11)
    await all_refused()
    assert await finish(db, fresh, b"fresh") == {"job0"}
    await all_refused()

    assert not await finish(db, fresh, b"again")
    assert not await db.write(lambda c: ledger.reap(c, 1000))
    assert not await db.write(lambda c: ledger.end(c, [(jobs.c.id == "job0", ledger.CANCELLED)], 99))
    assert [(row.status, row.outcome) for row in await rows(db)] == [("completed", b"fresh")]
    assert await db.read(ledger.open_queues) == []


async def test_a_renewed_lease_is_not_reaped(db):
    await fill(db, 2)
    kept, _ = await claim(db, now=0, count=2)
    assert await db.write(lambda c: ledger.renew(c, [kept], 20)) == {kept.id}
    await db.write(lambda c: ledger.reap(c, 15))
    assert [row.status for row in await rows(db)] == ["running", "queued"]


async def test_servers_that_claim_at_once_share_the_jobs_out(db):
    async def serve():
        done = []
        async with open_database(db.engine.url, patience=50) as own:
            while claims := await claim(own, now=0, count=3):
                done += [job_id for held in claims for job_id in await finish(own, held, b"{}")]
        return done

    await fill(db, 120)
    shares = await asyncio.gather(*(serve() for _ in range(4)))
    assert sorted(job_id for share in shares for job_id in share) == sorted(f"job{n}" for n in range(120))
    assert {row.attempt for row in await rows(db)} == {1}
    assert await db.read(ledger.open_queues) == []


async def test_writers_at_once_cannot_together_pass_a_keys_limit(db):
    def enter(name, connection):
        ledger.count_in(connection, replace(QUEUE, id=name), 1, 1, Limits(max_queued_lines=2))
        time.sleep(0.02)  # the others count meanwhile, unless they are made to wait

    outcomes = await asyncio.gather(
        *(db.write(partial(enter, name)) for name in "abcd"), return_exceptions=True
    )
    assert [type(each) for each in outcomes].count(TaskError) == len(await db.read(ledger.open_queues)) == 2


async def test_a_jobs_cost_does_not_grow_with_the_queue(tmp_path):
    """Counted in the steps of SQLite's virtual machine."""

    async def steps(length):
        async with open_database(sqlite_url(tmp_path / f"{length}.db")) as db:
            await fill(db, length)
            taken = []
            event.listen(
                db.engine,
                "checkout",
                lambda driver, *_: driver.set_progress_handler(lambda: taken.append(1), 1),
            )
            await db.read(ledger.open_queues)
            await db.read(lambda c: forecast.position(c, QUEUE.id, 0, length))
            [held, other] = await claim(db, now=0, count=2)
            await db.write(lambda c: (ledger.renew(c, [held, other], 5), ledger.reap(c, 1)))
            await db.write(lambda c: (ledger.assign(c, other, "", ""), ledger.release(c, other, [])))
            await finish(db, held, b"{}")
            await db.read(lambda c: (forecast.pace(c, QUEUE.id), forecast.backlog(c)))
            return len(taken)

    assert await steps(10_000) == await steps(2_000) > 0


def test_the_pace_leaves_out_the_time_when_nothing_ran():
    assert forecast.busy_seconds([(100, 104), (10, 13), (11, 12), (12, 15)]) == 9


async def test_more_leases_are_renewed_than_one_statement_can_name(db):
    def renew(connection):
        if not db.shared:
            connection.connection.driver_connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 4000)
        return ledger.renew(connection, claims, 500)

    await fill(db, 2500)
    claims = await claim(db, now=0, count=2500)
    assert await db.write(renew) == {f"job{n}" for n in range(2500)}
