"""The pool's models on a worker: a test plays the server, over a real link."""

import asyncio

import pytest
from msgspec.structs import replace

from gpupool.cli.first_models import fill_empty_pool
from gpupool.config import WorkerConfig
from gpupool.protocol.assignments import Assignment, Download
from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import Assign, Unload
from gpupool.protocol.rings import BlockRange, Member, Ring
from tests.server.rig import task, until
from tests.worker.lender import pool_lender

GB = 2**30
A, B = (Assignment(name, bytes=4 * GB) for name in "ab")
HEAD, TAIL = (
    Assignment("split", layers=BlockRange(*each), bytes=GB, loaded=True) for each in ((0, 9), (9, 30))
)


def kept(assignment, **fields):
    return replace(assignment, loaded=True, **fields)


def ring_of(it, epoch, guest=False):
    parts = [each.info.part for each in it.status.models]
    members = (Member("one", "one", guest, part, it.status.peer) for part in parts)
    return Ring(epoch, tuple(members), str(epoch).encode())


async def close_ring(it, epoch, guest=False):
    await until(lambda: [each.state for each in it.status.models] == ["ready", "ready"])
    ring = ring_of(it, epoch, guest)
    await it.assign(replace(HEAD, ring=ring), replace(TAIL, ring=ring))
    await until(lambda: it.status.models[0].ring.state == "closed")
    return ring


async def test_a_model_is_downloaded_then_loaded_on_demand_and_unloaded_when_told(tmp_path):
    (tmp_path / "download").touch()
    async with pool_lender(tmp_path, gpu={"max_memory_gb": 10}, storage={"max_gb": 7}) as it:
        capacity = it.status.capacity
        assert (capacity.cards[0].memory_bytes, capacity.storage_bytes) == (10 * GB, 7 * GB)
        await it.assign(A)
        await until(lambda: it.status.models[0].download == Download(1, 4))
        await it.ask("pause")
        assert not it.alive
        (tmp_path / "download").unlink()
        await it.ask("resume")
        await until(lambda: it.status.models[0].download is None)
        assert (it.states, it.loads, it.status.models[0].assigned) == ({"a": "idle"}, [], A)
        await it.desk.wait_for("A")
        assert await it.submit(task("a", tokens=1)).ended() == "done"
        it.send(Unload("a"))
        await until(lambda: it.states == {"a": "idle"} and not it.alive)


async def test_the_server_sets_only_what_describes_the_model(tmp_path):
    owners = {"threads": 1, "trust_remote_code": True, "executable": "mine", "idle_unload_seconds": 0.1}
    async with pool_lender(tmp_path, engines={"llm": owners}) as it:
        await it.assign(kept(A, context=512, revision="abc"))
        await until(lambda: it.states == {"a": "ready"})
        (keys,) = it.loads
        assert (keys["pool_model"], keys["threads"], keys["context"], keys["revision"]) == (
            True,
            1,
            512,
            "abc",
        )
        assert not {"trust_remote_code", "executable"} & keys.keys()
        await it.assign(replace(A, context=512, revision="abc"))  # no longer kept, so the owner's time counts
        await until(lambda: it.states == {"a": "idle"})


async def test_a_new_alias_keeps_the_engine_and_a_withdrawal_lets_answers_finish(tmp_path):
    async with pool_lender(tmp_path) as it:
        await it.assign(kept(A))
        await until(lambda: it.states == {"a": "ready"})
        await it.assign(kept(A, alias="chat"))
        answer = await it.begin("chat")
        await it.assign()
        assert (it.states, answer.end, len(it.alive), len(it.loads)) == ({}, None, 1, 1)
        assert it.refusal(task("chat")).code == "declined"
        it.cancel(answer)
        await until(lambda: not it.alive)


async def test_a_kept_model_gives_up_spare_pages_but_never_its_place(tmp_path):
    async with pool_lender(tmp_path, gpu={"max_memory_gb": 10}) as it:
        await it.assign(kept(A))
        await until(lambda: it.states == {"a": "ready"})
        await it.assign(kept(A), B, Assignment("vast", bytes=7 * GB))
        await it.desk.wait_for("b")
        await until(lambda: it.states["a"] == "ready")
        first, *later = (keys["max_memory_gb"] for keys in it.loads)
        assert (first, len(later), min(later) >= 4, sum(later) <= 10) == (7, 2, True, True)
        with pytest.raises(TaskError, match="does not fit beside the models that this machine keeps"):
            await it.desk.wait_for("vast")
        assert it.states == {"a": "ready", "b": "ready", "vast": "failed"}


async def test_a_direct_call_waits_for_a_kept_model_that_is_making_way(tmp_path):
    async with pool_lender(tmp_path, gpu={"max_memory_gb": 10}) as it:
        await it.assign(kept(A))
        await until(lambda: it.states == {"a": "ready"})
        answer = await it.begin("a")
        await it.assign(kept(A), B)
        other = asyncio.create_task(it.desk.wait_for("b"))
        await until(lambda: it.states["a"] == "idle")
        asyncio.get_running_loop().call_soon(it.cancel, answer)  # only if the wait lets others run
        assert [await it.desk.wait_for("a"), await other] == ["a", "b"]


async def test_each_model_goes_on_its_card_and_what_the_owner_does_not_lend_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPTED_CARDS", "[8, 12, 16]")
    rules = {"gpu": {"device_id": [0, 1]}, "load_control": {"cooldown_seconds": 1}, "engines": {"llm": {}}}
    async with pool_lender(tmp_path, **rules) as it:
        await it.assign(kept(A, card=0), kept(B, card=2), Assignment("c", type="whisper", loaded=True), TAIL)
        await until(lambda: it.states["a"] == "ready")
        assert [keys["device_id"] for keys in it.loads] == [0]
        causes = "card 2 is not lent", "no whisper engine", "a stage cannot count"
        assert all(cause in each.problem for cause, each in zip(causes, it.status.models[1:], strict=True))
        await it.ask("pause")
        await it.ask("resume")
        await until(lambda: it.states["a"] == "ready")
        assert [keys["model_id"] for keys in it.loads] == ["a", "a"]


async def test_a_gated_model_is_reported_as_denied_and_a_new_assignment_tries_again(tmp_path):
    (tmp_path / "gated").touch()
    async with pool_lender(tmp_path) as it:
        await it.assign(kept(A))
        await until(lambda: it.status.models[0].denied)
        (tmp_path / "gated").unlink()
        await it.assign()
        await it.assign(kept(A))
        await until(lambda: it.states == {"a": "ready"})


async def test_a_head_takes_tasks_only_in_a_closed_ring_which_a_restarted_stage_never_rejoins(tmp_path):
    async with pool_lender(tmp_path, load_control={"max_concurrent_jobs": 3}) as it:
        assert it.status.peer is None
        await it.assign(HEAD, TAIL)
        await until(lambda: [each.state for each in it.status.models] == ["ready", "ready"])
        assert (it.status.peer.host, it.status.models[1].info.part.seats) == ("127.0.0.1", 3)
        assert "waits for the machines" in it.refusal(task("split")).message
        ring = await close_ring(it, 1)
        with pytest.raises(TaskError, match="waits for the machines"):
            it.desk.submit(task("split"), print, epoch=2)
        answer = await it.begin("split")

        it.kill(layers="9:30")
        await until(lambda: (it.status.models[1].run, it.status.models[1].state) == (2, "ready"))
        await it.assign(replace(HEAD, ring=ring), replace(TAIL, ring=ring))
        assert it.status.models[1].ring is None
        await close_ring(it, 2, guest=True)
        assert (await answer.ended(), it.journal("joined")) == ("interrupted", ["1", "1", "2", "2"])
        with pytest.raises(TaskError, match="A guest holds"):
            await it.desk.wait_for("split")

        await it.ask("pause")
        await until(lambda: it.status.peer is None)
        assert (it.alive, [each.ring for each in it.status.models]) == ([], [None, None])


async def test_a_rings_signs_of_life_are_no_work_and_a_direct_call_knows_its_route(tmp_path):
    async with pool_lender(tmp_path) as it:
        await it.assign(HEAD, TAIL)
        await close_ring(it, 1)
        assert [model.worked_at - model.loaded_at for model in it.worker._shelf.models] == [0, 0]
        assert it.desk.route("split") == ("one", "one")


async def test_a_part_that_is_no_longer_kept_is_unloaded_and_no_request_brings_it_back(tmp_path):
    async with pool_lender(tmp_path, peer={"enabled": False}) as it:
        await it.assign(HEAD)
        await until(lambda: it.states == {"split": "ready"})
        assert (it.status.peer, it.status.capacity.listens) == (None, False)
        await it.assign(replace(HEAD, loaded=False))
        await until(lambda: not it.alive)
        it.desk.load("split", "live")
        assert it.states == {"split": "idle"}


async def test_a_worker_that_names_its_models_takes_only_a_ring_for_its_pinned_layers(tmp_path):
    async with pool_lender(tmp_path, takes=False) as it:
        for layers in ("0:9", "9:30"):
            it.add("split", layers=layers)
        await until(lambda: len(it.status.models) == 2)
        await close_ring(it, 1)
        await it.assign(kept(A))
        assert [(each.model, each.assigned, each.ring) for each in it.status.models] == [
            ("split", None, None)
        ] * 2


async def test_an_empty_pool_is_offered_a_model_until_the_admin_adds_one(tmp_path):
    async with pool_lender(tmp_path) as it:
        filling = asyncio.create_task(fill_empty_pool(it.worker, WorkerConfig()))
        it.send(Assign("empty", empty_pool=True))
        await until(lambda: it.states)
        assert (it.states, it.loads) == ({"HuggingFaceTB/SmolLM2-135M-Instruct": "idle"}, [])
        assert it.worker.status().models[0].context == 98
        await it.desk.wait_for(*it.states)
        await it.assign(A)
        await filling
        await until(lambda: it.states == {"a": "idle"} and not it.alive)


async def test_only_two_models_download_unasked_and_one_that_is_asked_for_goes_ahead(tmp_path):
    (tmp_path / "download").touch()
    async with pool_lender(tmp_path) as it:
        await it.assign(*(Assignment(name, bytes=GB) for name in "abcd"))
        it.desk.load("d", "job")
        await until(lambda: sum(bool(each.download.total_bytes) for each in it.status.models) >= 3)
        assert (it.status.models[2].download, (await it.ask("status")).processes) == (Download(0, 0), 3)
        (tmp_path / "download").unlink()
        await until(lambda: not any(each.download for each in it.status.models))
