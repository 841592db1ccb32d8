"""Submitting, following and cancelling jobs."""

import asyncio
from datetime import datetime

import pytest

from gpupool.protocol.frames import Submit
from tests.server.jobs.calls import (
    JOBS,
    STALL,
    begun,
    counted,
    ended,
    new_key,
    refusal,
    request,
    show,
    started,
    submit,
)
from tests.server.rig import MODEL, pool, server, until


@pytest.fixture
async def rig(tmp_path):
    async with pool(tmp_path) as rig:
        yield rig


async def test_a_job_gives_its_result_and_its_history(rig):
    job = (await rig.http.post(f"{JOBS}/sync", json=request({"tokens": 4, "prompt": 40}))).json()
    usage = {"prompt_tokens": 40, "completion_tokens": 4, "total_tokens": 44, "cached_tokens": 0}
    assert job["result"] == {"response": counted(4), "finish_reason": "length", "usage": usage}
    facts = {"status": "completed", "error": None, "worker_id": "one", "region": "here", "model": MODEL}
    assert job.items() >= (facts | {"queue_position": None, "attempts": 1}).items()
    times = [datetime.fromisoformat(job[f"{step}_at"]) for step in ("created", "started", "completed")]
    assert times == sorted(times)
    assert await show(rig, job) == job
    [task] = [frame.task for frame in rig.bus.frames(Submit)]
    assert (task.lane, task.sampling.top_p, task.sampling.top_k) == ("job", 0.9, 50)
    assert (task.default_max_tokens, task.cache_salt) == (2048, "admin")


async def test_a_bad_job_is_refused_by_the_field_at_fault(rig):
    for body, status, param in [
        (request(type="poetry"), 400, "type"),
        ({"type": "llm"}, 400, "params"),
        ({"type": "llm", "params": {}}, 400, "messages"),
        (request(params={"max_token": 1}), 400, "max_token"),
        (request(params={"temperature": "hot"}), 400, "temperature"),
        (request(params={"model": ""}), 400, "model"),
        (request(params={"model": "never\0served"}), 404, "model"),
        (request(priority=2**40), 400, "priority"),
        (request(timeout_seconds=0), 400, "timeout_seconds"),
        (request(region="a\0"), 400, "region"),
        (request(allow_cross_region=False), 400, "region"),
    ]:
        reply = await rig.http.post(JOBS, json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert (await rig.http.get(JOBS)).json() == {"data": [], "has_more": False}
    assert refusal(await rig.http.get(f"{JOBS}/a%00")) == (404, "not_found")


async def test_the_model_may_be_left_out_only_where_there_is_one(rig):
    await rig.add_worker("two", model_id="Other/Model", alias="other")
    assert "Org/Model, Other/Model, other" in (await rig.http.post(JOBS, json=request())).text
    assert (await ended(rig, await submit(rig, params={"model": "OTHER"})))["worker_id"] == "two"
    _, narrow = await new_key(rig, models=[MODEL])
    assert (await submit(rig, headers=narrow))["model"] == MODEL
    reply = await rig.http.post(JOBS, json=request(params={"model": "other"}), headers=narrow)
    assert refusal(reply) == (403, "forbidden")


async def test_an_idempotency_key_makes_one_job_however_many_arrive_at_once(rig):
    once = {"Idempotency-Key": "first"}
    same = await asyncio.gather(*(submit(rig, headers=once) for _ in range(12)))
    assert len({job["job_id"] for job in same}) == 1
    done = await ended(rig, same[0])
    reordered = dict(reversed(request().items()))
    assert (await rig.http.post(f"{JOBS}/sync", json=reordered, headers=once)).json() == done
    assert started(rig) == [done["job_id"]]
    assert refusal(await rig.http.post(JOBS, json=request(priority=1), headers=once)) == (409, "conflict")
    _, other = await new_key(rig)
    assert (await submit(rig, headers=once | other))["job_id"] != done["job_id"]


async def test_a_job_is_private_to_its_key(rig):
    _, other = await new_key(rig)
    job = await submit(rig, STALL, headers=other)
    for method, query in [("GET", {}), ("GET", {"wait": 5}), ("DELETE", {}), ("DELETE", {"purge": True})]:
        reply = await rig.http.request(method, f"{JOBS}/{job['job_id']}", params=query)
        assert refusal(reply) == (404, "not_found")
    assert (await rig.http.get(JOBS)).json()["data"] == []
    assert (await begun(rig, job, other))["status"] == "running"


async def test_cancelling_stops_the_work_and_only_a_purge_erases(rig):
    job = await begun(rig, await submit(rig, STALL))
    assert (await show(rig, job, wait=0.01))["status"] == "running"
    waiting = asyncio.create_task(ended(rig, job))
    url = f"{JOBS}/{job['job_id']}"
    cancelled = (await rig.http.delete(url)).json()
    assert (cancelled["status"], cancelled["result"]) == ("cancelled", None)
    assert await waiting == cancelled
    await until(lambda: rig.journal("cancelled"))

    done = await ended(rig, await submit(rig))
    assert (await rig.http.delete(f"{JOBS}/{done['job_id']}")).json() == done
    await rig.http.delete(url, params={"purge": True})
    assert refusal(await rig.http.get(url)) == (404, "not_found")
    assert (await rig.http.get(JOBS)).json()["data"] == [done]


async def test_the_list_is_newest_first_in_pages(rig):
    ids = [(await ended(rig, await submit(rig)))["job_id"] for _ in range(3)]
    stalled = await begun(rig, await submit(rig, STALL))

    async def listed(**query):
        page = (await rig.http.get(JOBS, params=query)).json()
        return [job["job_id"] for job in page["data"]], page["has_more"]

    assert await listed(limit=2) == ([stalled["job_id"], ids[2]], True)
    assert await listed(limit=2, after=ids[2]) == ([ids[1], ids[0]], False)
    assert await listed(status="running") == ([stalled["job_id"]], False)


async def test_priority_orders_a_keys_jobs_and_keys_take_turns(tmp_path):
    async with server(tmp_path) as rig:
        await rig.add_worker(settings={"load_control": {"max_concurrent_jobs": 1}})
        await ended(rig, await submit(rig))
        blocker = await begun(rig, await submit(rig, STALL))
        _, other = await new_key(rig)
        low, first, second = [await submit(rig, priority=priority) for priority in (-1, 5, 5)]
        theirs = [await submit(rig, headers=other, priority=-9) for _ in range(2)]
        waiting = [await show(rig, job) for job in (first, second, low)]
        assert [job["queue_position"] for job in waiting] == [1, 2, 3]
        assert "busy" in waiting[0]["waiting_reason"]
        assert waiting[2]["estimated_wait_seconds"] >= waiting[0]["estimated_wait_seconds"] >= 0

        await rig.http.delete(f"{JOBS}/{blocker['job_id']}")
        await ended(rig, low)
        assert started(rig)[2:] == [job["job_id"] for job in (first, theirs[0], second, theirs[1], low)]


async def test_a_job_held_to_its_region_waits_for_it_and_holds_up_no_other(rig):
    held = await submit(rig, region="oceania", allow_cross_region=False, priority=9)
    free = await submit(rig, preferred_region="oceania")
    assert (await ended(rig, free))["region"] == "here"
    held = await show(rig, held)
    assert (held["status"], held["attempts"], held["estimated_wait_seconds"]) == ("queued", 0, None)
    assert "oceania" in held["waiting_reason"]
    await rig.add_worker("far", settings={"region": "oceania"})
    assert (await ended(rig, held))["worker_id"] == "far"
    assert (await ended(rig, await submit(rig, region="oceania")))["worker_id"] == "far"


async def test_the_timeout_counts_from_the_start_of_a_run(rig):
    patient = await submit(rig, timeout_seconds=2, region="later", allow_cross_region=False)
    slow = await ended(rig, await submit(rig, STALL, timeout_seconds=2))
    assert (slow["status"], slow["error"]["code"], slow["attempts"]) == ("failed", "timeout", 1)
    await until(lambda: rig.journal("cancelled"))
    await rig.add_worker("two", settings={"region": "later"})
    assert (await ended(rig, patient))["status"] == "completed"


async def test_a_job_that_crashes_its_engine_fails_alone(rig):
    neighbour = await submit(rig, {"tokens": 30, "delay": 0.01})
    poison = await submit(rig, {"tokens": 5, "fault": "crash", "at": 1})
    assert (await ended(rig, poison))["error"]["code"] == "engine_crashed"
    assert (await ended(rig, neighbour))["result"]["response"] == counted(30)


async def test_a_spent_keys_queued_jobs_end_and_say_why(rig):
    _, small = await new_key(rig, token_budget=10)
    waiting = await submit(rig, headers=small, region="away", allow_cross_region=False)
    assert (await ended(rig, await submit(rig, {"tokens": 20}, headers=small), small))[
        "status"
    ] == "completed"
    error = (await ended(rig, waiting, small))["error"]
    assert (error["code"], "budget of 10 tokens" in error["message"]) == ("budget_exceeded", True)
    assert refusal(await rig.http.post(JOBS, json=request(), headers=small)) == (429, "budget_exceeded")


async def test_a_revoked_keys_queued_jobs_end_and_say_why(rig):
    key_id, headers = await new_key(rig)
    job = await submit(rig, headers=headers, region="away", allow_cross_region=False)
    caller = await rig.server.keys.caller(key_id)
    await rig.server.keys.revoke(key_id)
    assert "revoked" in (await rig.server.jobs.wait(caller, job["job_id"], 50)).error.message


@pytest.mark.parametrize(("limit", "value"), [("JOBS", "2"), ("JOB_BYTES", "2900")])
async def test_what_a_key_may_queue_is_bounded(tmp_path, monkeypatch, limit, value):
    monkeypatch.setenv(f"GPUPOOL_MAX_QUEUED_{limit}", value)
    script = STALL | {"padding": "x" * 1000}
    async with pool(tmp_path) as rig:
        first, _ = (
            await submit(rig, script),
            await submit(rig, script, region="far", allow_cross_region=False),
        )
        reply = await rig.http.post(JOBS, json=request(script))
        assert refusal(reply) == (429, "rate_limited")
        assert f"GPUPOOL_MAX_QUEUED_{limit}" in reply.text
        assert len((await rig.http.get(JOBS)).json()["data"]) == 2
        await submit(rig, script, headers=(await new_key(rig))[1])
        await rig.http.delete(f"{JOBS}/{first['job_id']}")
        await submit(rig, script)


async def test_the_admin_sees_the_jobs_that_are_still_in_the_database(rig):
    await begun(rig, await submit(rig, STALL))
    for _ in range(3):
        await submit(rig, region="Away", allow_cross_region=False)
    regions = {each["region"]: each for each in (await rig.http.get("/api/v1/queue")).json()}
    assert {name: each["waiting"]["job"] for name, each in regions.items()} == {"away": 3, "here": 0}


async def test_a_guests_names_cost_other_keys_neither_their_default_model_nor_their_alias(tmp_path):
    async with server(tmp_path) as rig:
        await rig.add_worker(alias="chat")
        await rig.add_worker("stranger", guest=True, model_id="Other/Model", alias="chat")
        assert (await submit(rig))["model"] == MODEL
        _, narrow = await new_key(rig, models=[MODEL], allow_guests=True)
        for _ in range(3):
            job = await submit(rig, params={"model": "chat"}, headers=narrow)
            assert (await ended(rig, job, narrow))["worker_id"] == "one"
