"""Several models on one machine."""

import asyncio

import pytest

from gpupool.errors import ModelError
from gpupool.protocol.events import TaskError
from tests.server.rig import MODEL, task, until
from tests.worker.lender import lender

CAP = {"max_memory_gb": 10}


async def test_models_load_as_far_as_they_fit_and_one_that_fails_stops_no_other(tmp_path):
    async with lender(tmp_path, gpu=CAP) as it:
        needs = {"a": 4, "missing": 1, "b": 7, "c": 2}
        a, missing, b, c = (
            it.add(name, need_gb=need, load=name == "missing" and "unfetchable")
            for name, need in needs.items()
        )
        with pytest.raises(ModelError, match="No such model"):
            await missing.loaded()
        assert [await model.loaded() is not None for model in (a, b, c)] == [True, False, True]
        assert [(keys["model_id"], keys["max_memory_gb"]) for keys in it.loads] == [("a", 6), ("c", 4)]


async def test_a_slow_download_does_not_hold_the_others_up(tmp_path):
    async with lender(tmp_path, gpu=CAP, timing={"silence": 0.1}) as it:
        it.add("slow", load="endless download")
        await it.load("quick", need_gb=2)
        assert (it.states["slow"], it.loads[0]["max_memory_gb"]) == ("loading", 5)
        await until(lambda: it.journal("fetching"))
        await it.ask("pause")
        assert not it.alive


async def test_the_least_recently_used_makes_way_and_is_gone_before_the_next_loads(tmp_path):
    async with lender(tmp_path, gpu=CAP) as it:
        for model in [it.add(name, need_gb=4) for name in "abc"]:
            await model.loaded()
        await it.submit(task("a", tokens=1)).ended()
        (tmp_path / "hold").touch()
        assert it.refusal(task("c", tokens=1)).code == "declined"
        await until(lambda: len(it.journal("loading")) == 3)
        assert len(it.alive) == 2
        (tmp_path / "hold").unlink()
        await it.desk.wait_for("c")
        assert it.states == {"a": "ready", "b": "idle", "c": "ready"}


async def test_queued_work_never_evicts_live_use_and_live_answers_may_finish_first(tmp_path):
    async with lender(tmp_path, gpu=CAP) as it:
        for model in [it.add(name, need_gb=6) for name in "ab"]:
            await model.loaded()
        chat, line = await it.begin("a"), await it.begin("a", lane="batch")
        it.desk.load("b", "job")
        await it.submit(task("a", tokens=50)).ended()
        assert it.states == {"a": "ready", "b": "idle"}
        waiting = asyncio.create_task(it.desk.wait_for("b"))
        await until(lambda: it.states == {"a": "idle", "b": "loading"})
        assert (chat.end, it.refusal(task("a", tokens=1)).code) == (None, "declined")
        it.cancel(chat)
        await waiting
        assert line.end == "interrupted"
        assert await it.submit(task("b", tokens=1)).ended() == "done"  # though a was asked for meanwhile
        await until(lambda: it.states == {"a": "ready", "b": "idle"})


async def test_queued_work_loads_a_model_in_place_of_one_that_is_not_in_use(tmp_path):
    async with lender(tmp_path, gpu=CAP) as it:
        for model in [it.add(name, need_gb=6) for name in "ab"]:
            await model.loaded()
        it.desk.load("B", "batch")
        await until(lambda: it.states == {"a": "idle", "b": "ready"})


async def test_all_cards_are_used(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPTED_CARDS", "[8, 12]")
    async with lender(tmp_path, gpu={"device_id": "all"}) as it:
        for model in [it.add(name, need_gb=7) for name in "ab"]:
            await model.loaded()
        assert [(keys["device_id"], keys["max_memory_gb"]) for keys in it.loads] == [(1, 12), (0, 8)]


async def test_a_model_that_had_everything_shares_it_with_a_later_one(tmp_path):
    async with lender(tmp_path, gpu=CAP) as it:
        await it.load("a", max_memory_gb=10)
        await it.load("b", max_memory_gb=10)
        await until(lambda: it.states == {"a": "ready", "b": "ready"})
        assert [keys["max_memory_gb"] for keys in it.loads] == [10, 5, 5]


async def test_an_idle_model_is_unloaded_and_comes_back_when_asked_for(tmp_path):
    async with lender(tmp_path) as it:
        await it.load(idle_unload_seconds=0.5)
        running = await it.begin()
        await it.submit(task(tokens=3, delay=0.25)).ended()
        assert running.end is None
        it.cancel(running)
        await until(lambda: it.states[MODEL] == "idle" and not it.alive)
        await it.desk.wait_for(MODEL)
        assert await it.submit(task(tokens=1)).ended() == "done"


async def test_a_load_that_fails_after_a_pause_is_logged_and_tried_after_the_next(tmp_path, caplog):
    async with lender(tmp_path) as it:
        await it.ask("pause")
        assert await it.add().loaded() is None
        (tmp_path / "missing").touch()
        await it.ask("resume")
        await until(lambda: f"Going on without {MODEL}: No such model" in caplog.text)
        with pytest.raises(TaskError, match="No such model"):
            await it.desk.wait_for(MODEL)
        (tmp_path / "missing").unlink()
        await it.ask("pause")
        await it.ask("resume")
        assert await it.desk.wait_for(MODEL) == MODEL
