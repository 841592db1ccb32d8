"""Dispatch to real workers over real links, with scripted engines."""

import asyncio

import pytest
from msgspec.structs import replace

from gpupool.api.service import Caller
from gpupool.protocol.frames import Events, Submit
from gpupool.server.dispatch import queue
from gpupool.worker.control import request
from tests.server.rig import MODEL, pool, server, stalled, task, until


async def test_an_answer_of_many_windows_arrives_whole(tmp_path):
    async with pool(tmp_path) as rig:
        assert await rig.outcome(task(tokens=1000)) == (list(range(1000)), None)


async def test_a_full_queue_answers_429_to_its_key_and_503_to_others(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "KEY_SHARE", 1)
    monkeypatch.setattr(queue, "MAX_WAITING", 1)
    async with server(tmp_path) as rig:
        await rig.add_worker(max_batch=1)
        other = (await rig.http.post("/api/v1/keys", json={"name": "other"})).json()["key"]
        async with rig.run(stalled()):
            waiting = asyncio.create_task(rig.outcome(task(tokens=1), Caller("admin", region="Oceania")))
            await until(rig.dispatcher.seating.queue.lanes)
            for key, status in ((rig.key, 429), (other, 503)):
                headers, body = {"Authorization": f"Bearer {key}"}, {"model": MODEL, "prompt": "hi"}
                reply = await rig.http.post("/v1/completions", json=body, headers=headers)
                assert (reply.status_code, reply.headers["Retry-After"]) == (status, "5")
            figures = (await rig.http.get("/api/v1/queue")).json()
            rows = [
                (row["region"], row["workers"], row["running"]["live"], row["waiting"]["live"])
                for row in figures
            ]
            assert rows == [("here", 1, 1, 0), ("oceania", 0, 0, 1)]
            for route in ("queue", "workers"):
                assert (await rig.http.get(f"/api/v1/{route}", headers=headers)).status_code == 403
        assert await waiting == ([0], None)


async def test_only_the_task_that_crashes_an_engine_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPTED_NAME", "first")
    async with server(tmp_path) as rig, (worker := rig.make_worker()).running():
        worker.add(rig.keys(max_batch=16))
        bystanders = [await rig.begin(task(tokens=5, fault="stall", at=2, only="first")) for _ in range(15)]
        monkeypatch.setenv("SCRIPTED_NAME", "restarted")
        tokens, failure = await rig.outcome(task(tokens=9, fault="crash", at=3))
        assert (tokens[:3], failure.code) == ([0, 1, 2][: len(tokens)], "engine_crashed")
        assert await asyncio.gather(*bystanders) == [(list(range(5)), None)] * 15
        assert sum(frame.task.alone for frame in rig.bus.frames(Submit)) >= 16
        assert rig.journal("crowded") == []


async def test_one_steps_tokens_travel_as_one_message(tmp_path):
    async with pool(tmp_path) as rig:
        outcomes = await asyncio.gather(*(rig.outcome(task(tokens=200)) for _ in range(8)))
        assert outcomes == [(list(range(200)), None)] * 8
        assert max(len({event.task for event in frame.events}) for frame in rig.bus.frames(Events)) == 8


async def test_large_events_keep_their_order_among_small_ones(tmp_path):
    async with pool(tmp_path) as rig:
        tasks = task(tokens=50, prompt=500_000), task(tokens=50, pad=100_000), task(tokens=50)
        assert await asyncio.gather(*map(rig.outcome, tasks)) == [(list(range(50)), None)] * 3


async def test_a_task_of_many_pieces_is_submitted_once(tmp_path):
    async with pool(tmp_path) as rig:
        large = task(tokens=2, ballast="x" * 20_000_000)
        assert await rig.outcome(large) == ([0, 1], None)
        assert rig.journal("submitted") == [large.id]


async def test_names_and_aliases_match_in_any_case(tmp_path):
    async with server(tmp_path) as rig:
        await rig.add_worker(alias="Straße")
        for name in ("org/MODEL", "STRASSE", "straße"):
            assert await rig.outcome(task(name, tokens=1)) == ([0], None)
        _, failure = await rig.outcome(task("other", tokens=1))
        assert (failure.code, failure.param) == ("model_not_found", "model")
        assert "Org/Model, Straße" in failure.message
        listed = (await rig.http.get("/v1/models")).json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in listed] == [("Straße", 99), (MODEL, 99)]


async def test_the_idle_worker_gets_the_next_task(tmp_path):
    async with pool(tmp_path) as rig:
        await rig.add_worker("two")
        async with rig.run(stalled()) as first, rig.run(stalled()) as second:
            assert {first.route, second.route} == {("one",), ("two",)}


async def test_a_request_waits_for_a_load_and_the_wait_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "MAX_WAITING", 1)
    (tmp_path / "hold").touch()
    async with server(tmp_path) as rig:
        early = asyncio.create_task(rig.outcome(task(tokens=2)))  # before any worker has said hello
        await rig.add_worker(wait=False)
        assert (await rig.http.get("/ready")).status_code == 503
        assert (await rig.outcome(task(tokens=2)))[1].code == "overloaded"
        assert not early.done()
        (tmp_path / "hold").unlink()
        assert await early == ([0, 1], None)
        assert (await rig.http.get("/ready")).status_code == 200


async def test_a_load_that_takes_too_long_gives_503(tmp_path):
    (tmp_path / "hold").touch()
    async with server(tmp_path, load_wait=0.05) as rig:
        await rig.add_worker(wait=False)
        reply = await rig.http.post("/v1/completions", json={"model": MODEL, "prompt": "{}"})
        assert reply.status_code == 503
        assert "Retry-After" in reply.headers
        assert "still loading" in reply.json()["error"]["message"]


async def test_waiting_requests_hear_why_a_load_failed(tmp_path):
    (tmp_path / "hold").touch()
    (tmp_path / "missing").touch()
    async with server(tmp_path) as rig:
        await rig.add_worker(wait=False)
        waiting = asyncio.create_task(rig.outcome(task(tokens=2)))
        (tmp_path / "hold").unlink()
        _, failure = await waiting
        assert failure.code == "unavailable"
        assert failure.message.endswith("No such model. Check its name.")


async def test_a_pool_that_stays_empty_has_no_models(tmp_path):
    async with server(tmp_path, silence=0.1) as rig:
        assert (await rig.outcome(task(tokens=1)))[1].code == "model_not_found"


async def test_the_list_of_workers_says_what_each_does_and_why_not(tmp_path):
    async with server(tmp_path) as rig:

        async def view(status):
            await until(lambda: rig.dispatcher.ready == (status == "online"))
            (listed,) = (await rig.http.get("/api/v1/workers")).json()
            assert (listed["id"], listed["status"], listed["guest"]) == ("one", status, True)
            return listed

        worker = rig.make_worker(guest=True, load_control={"max_concurrent_jobs": 4})
        assert (await view("offline"))["hardware"] is None
        async with worker.running():
            worker.add(rig.keys())
            worker.add(rig.keys(model_id="Broken", load="unfetchable"))
            await until(lambda: [offer.model.state for offer in rig.offers("one")] == ["ready", "failed"])
            caller = Caller("k", allow_guests=True)
            await rig.outcome(task(tokens=6, prompt=80, delay=0.05), caller)
            async with rig.run(stalled(), caller):
                listed = await view("online")
            (engine,) = listed["engines"]
            assert (listed["region"], listed["running_tasks"], listed["seats"]) == ("here", 1, 4)
            assert (listed["loaded_models"], listed["hardware"]["cores"] > 0) == ([MODEL], True)
            assert listed["failed_models"] == [
                {"model": "Broken", "problem": "No such model. Check its name."}
            ]
            assert (engine["device"], engine["kernels"], engine["context"]) == ("cpu", "plain", 99)
            assert min(engine["tokens_per_second"], engine["prefill_tokens_per_second"]) > 0
            await asyncio.to_thread(request, rig.data("one"), "pause")
            assert "pause" in (await view("paused"))["reason"]
        await until(lambda: not rig.offers("one")[0].worker.online)
        assert (await view("offline"))["engines"] == []


async def test_stopping_ends_streams_with_an_error_and_stops_their_work(tmp_path):
    async with pool(tmp_path) as rig:
        outcome = await rig.begin(stalled())
        rig.dispatcher.stop()
        assert "shutting down" in (await outcome)[1].message
        await until(lambda: rig.journal("cancelled"))


@pytest.mark.parametrize("field", [{"cache_salt": "\ud800"}, {"n": 2**70}])
async def test_a_task_that_no_frame_can_hold_fails_alone(tmp_path, field):
    async with pool(tmp_path) as rig:
        assert (await rig.outcome(replace(task(tokens=1), **field)))[1].code == "invalid_request"
        assert await rig.outcome(task(tokens=1)) == ([0], None)
