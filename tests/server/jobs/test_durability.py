"""An accepted job outlasts restarts, pauses, lost links and a database that takes no writes."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial

from sqlalchemy import event

from gpupool.protocol.frames import Submit
from gpupool.server.jobs import ledger
from gpupool.server.jobs.tables import jobs
from gpupool.server.serve import serve
from gpupool.server.store.place import DATABASE_FILE
from tests.server.jobs.calls import (
    JOBS,
    STALL,
    begun,
    control,
    counted,
    ended,
    eventually,
    refusal,
    request,
    show,
    started,
    submit,
)
from tests.server.rig import MODEL, pool, server, until
from tests.transport.relay import relay_to

ON_ONE = STALL | {"only": "one"}


async def test_jobs_wait_through_a_restart_and_rerun_with_their_seed(tmp_path):
    async with pool(tmp_path) as rig:
        job = await begun(rig, await submit(rig, ON_ONE))
        [first] = rig.bus.frames(Submit)
    async with server(tmp_path) as rig:
        # A new server first expects its workers back, and so has no reason to give.
        waiting = await eventually(lambda: show(rig, job), lambda seen: seen["waiting_reason"])
        assert (waiting["status"], waiting["worker_id"], waiting["started_at"]) == ("queued", None, None)
        later = [await submit(rig, params=params) for params in ({"model": MODEL.upper(), "seed": 7}, {})]
        reply = await rig.http.post(JOBS, json=request(params={"model": "Other/Model"}))
        assert refusal(reply) == (404, "model_not_found")

        await rig.add_worker("two")
        rerun = await ended(rig, job)
        assert rerun["result"]["response"] == counted(9)
        assert rerun["attempts"] > 1  # it may also have been claimed while the first server stopped
        assert [(await ended(rig, each))["status"] for each in later] == ["completed"] * 2
        seeds = {frame.task.id: frame.task.sampling.seed for frame in rig.bus.frames(Submit)}
        assert seeds[f"{job['job_id']}-{rerun['attempts']}"] == first.task.sampling.seed
        assert seeds[f"{later[0]['job_id']}-1"] == 7
        assert seeds[f"{later[1]['job_id']}-1"] not in (None, first.task.sampling.seed)


async def test_a_pool_that_has_served_nothing_takes_no_job(tmp_path):
    async with server(tmp_path) as rig:
        assert refusal(await rig.http.post(JOBS, json=request())) == (404, "model_not_found")


async def test_time_without_a_worker_is_not_charged_to_the_timeout(tmp_path):
    async with pool(tmp_path) as rig:
        job = await begun(rig, await submit(rig, ON_ONE, timeout_seconds=2))
        await control(rig, "pause")
        waiting = await eventually(lambda: show(rig, job), lambda seen: seen["status"] != "running")
        assert (waiting["status"], "not lending" in waiting["waiting_reason"]) == ("queued", True)
        assert "Try again" not in waiting["waiting_reason"]
        await rig.add_worker("two")
        assert (await ended(rig, job))["result"]["response"] == counted(9)


async def test_pauses_and_lost_links_never_fail_a_job(tmp_path):
    async with server(tmp_path) as rig, relay_to(rig.port) as relay:
        await rig.add_worker(url=relay.url)
        job = await submit(rig, ON_ONE)
        for runs in range(1, 8):
            await until(lambda runs=runs: len(started(rig)) >= runs)
            if runs % 2:
                relay.cut()
            else:
                await control(rig, "pause")
                await control(rig, "resume")
        await until(lambda: len(started(rig)) >= 8)
        await rig.add_worker("two")
        await control(rig, "pause")
        assert (await ended(rig, job))["result"]["response"] == counted(9)


async def test_a_full_disk_refuses_new_jobs_and_keeps_results_until_there_is_room(tmp_path, caplog):
    async with pool(tmp_path, silence=4) as rig:
        pages = 2**30
        event.listen(
            rig.server.jobs.db.engine,
            "checkout",
            lambda driver, *_: driver.execute(f"PRAGMA max_page_count = {pages}"),
        )
        await rig.add_worker("two", settings={"region": "far"})
        await control(rig, "pause", "two")
        job = await begun(rig, await submit(rig, ON_ONE | {"pad": 10**5}))
        queued = await submit(rig, region="nowhere", allow_cross_region=False)

        pages = 1  # SQLite reads that as the size that the file has now
        reply = await rig.http.post(JOBS, json=request({"padding": "x" * 10**5}))
        assert refusal(reply) == (507, "storage_full")
        await control(rig, "resume", "two")
        await until(lambda: rig.offers("two")[0].machine.lending)
        await control(rig, "pause")
        await until(lambda: "kept in memory" in caplog.text)
        assert (await show(rig, job))["status"] == "running"
        assert "disk is full" in (await show(rig, queued))["waiting_reason"]

        pages = 2**30
        done = await ended(rig, job)
        assert (len(done["result"]["response"]), done["attempts"]) == (len(counted(9)) + 9 * 10**5, 1)
        assert len((await rig.http.get(JOBS)).json()["data"]) == 2


async def test_a_database_locked_past_the_lease_costs_no_second_run(tmp_path):
    async with pool(tmp_path, silence=2) as rig:
        job = await begun(rig, await submit(rig, {"tokens": 60, "delay": 0.05}))
        with closing(sqlite3.connect(tmp_path / "server" / DATABASE_FILE, check_same_thread=False)) as other:
            await asyncio.to_thread(other.execute, "BEGIN IMMEDIATE")
            lapsed = "SELECT lease_until < (julianday() - 2440587.5) * 86400 FROM jobs"
            await until(lambda: other.execute(lapsed).fetchone()[0])
        assert (await ended(rig, job))["attempts"] == 1


async def test_a_server_whose_claim_was_taken_stops_that_run(tmp_path):
    async with pool(tmp_path) as rig:
        job = await begun(rig, await submit(rig, STALL))
        waiting = asyncio.create_task(ended(rig, job))
        await until(lambda: rig.server.jobs.runner.waiters._events)
        elsewhere = [(jobs.c.id == job["job_id"], ledger.CANCELLED)]
        await rig.server.jobs.db.write(lambda connection: ledger.end(connection, elsewhere, 1))
        await until(lambda: rig.journal("cancelled"))
        async with asyncio.timeout(30):  # well before its own wait would end
            assert (await waiting)["status"] == "cancelled"


async def test_retention_erases_only_what_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.server.rig.serve", partial(serve, retention_days=1 / 86400))
    async with pool(tmp_path) as rig:
        open_job = await begun(rig, await submit(rig, STALL))
        done = await ended(rig, await submit(rig))
        await eventually(lambda: show(rig, done), lambda seen: "job_id" not in seen)
        assert (await show(rig, open_job))["status"] == "running"
