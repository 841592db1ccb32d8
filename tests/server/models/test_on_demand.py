"""Requests and jobs for pool models that are not loaded, on real workers with scripted engines."""

import shutil

import pytest

from gpupool.protocol.pool_models import MODELS_PATH
from gpupool.worker import placement
from tests.runtime.tiny import save_tiny
from tests.server.jobs.calls import JOBS, ended, eventually, show, submit
from tests.server.models.test_routes import CHAT, WHOLE, add, lend, view
from tests.server.rig import server, task, until

ONE = 0.001  # GB. The model's weights and one context take 0.00077
BEAT = 0.2  # seconds. Each costs a decision of the reconciler


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    first = save_tiny(tmp_path_factory.mktemp("first"), "llama", {"tie_word_embeddings": True})
    return first, shutil.copytree(first, tmp_path_factory.mktemp("second"), dirs_exist_ok=True)


@pytest.fixture(autouse=True)
def scripted(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRIPTED_FOLDER", str(tmp_path))


def chat(rig, model="tiny"):
    return rig.http.post("/v1/chat/completions", json=CHAT | {"model": model})


def states(rig):
    return {offer.model.alias: offer.model.state for offer in rig.offers("one")}


async def test_past_the_wait_a_request_hears_of_the_download_and_a_job_waits_on(tmp_path, folders):
    (tmp_path / "download").touch()
    async with server(tmp_path, beat=BEAT, load_wait=0.4) as rig:
        await lend(rig, "one", WHOLE)
        await add(rig, folders[0])
        await until(lambda: rig.journal("fetching") and rig.offers("one")[0].model.download.total_bytes)
        job = await submit(rig)
        for refused in (await chat(rig), await chat(rig)):
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
            assert "Tiny is still downloading (25% done)" in refused.text
        (worker,) = (await rig.http.get("/api/v1/workers")).json()
        assert worker["downloads"] == {str(folders[0]): {"done_bytes": 1, "total_bytes": 4}}
        assert (await show(rig, job))["status"] in ("queued", "running")
        (tmp_path / "download").unlink()
        assert (await ended(rig, job))["status"] == "completed"


async def test_a_job_waits_out_live_use_and_a_request_does_not(tmp_path, folders, monkeypatch):
    async with server(tmp_path, beat=BEAT) as rig:
        await lend(rig, "one", ONE)
        await add(rig, folders[0])
        await add(rig, folders[1], alias="Other")
        assert (await chat(rig)).status_code == 200
        job = await submit(rig, params={"model": "other"})
        await until(lambda: rig.offers("one")[1].loads_asked > 5 and not rig.offers("one")[1].model.download)
        assert (states(rig), len(rig.journal("loading"))) == ({"Tiny": "ready", "Other": "idle"}, 1)
        monkeypatch.setattr(placement, "LIVE_USE", 0)
        assert (await ended(rig, job))["status"] == "completed"
        assert (await chat(rig)).status_code == 200
        assert states(rig) == {"Tiny": "ready", "Other": "idle"}


async def test_a_job_gets_the_spare_pages_of_a_kept_model_that_nobody_uses(tmp_path, folders):
    async with server(tmp_path, beat=BEAT) as rig:
        await lend(rig, "one", 2 * ONE)
        await add(rig, folders[0], keep_loaded=True)
        await until(lambda: states(rig) == {"Tiny": "ready"})
        await add(rig, folders[1], alias="Other")
        assert (await ended(rig, await submit(rig, params={"model": "other"})))["status"] == "completed"
        await until(lambda: states(rig) == {"Tiny": "ready", "Other": "ready"})


async def test_a_worker_without_access_is_named_and_a_removed_model_takes_no_jobs(tmp_path, folders):
    (tmp_path / "gated").touch()
    async with server(tmp_path, beat=BEAT) as rig:
        await lend(rig, "one", WHOLE)
        await add(rig, folders[0])
        await until(lambda: view(rig).state == "unavailable")
        refused = await chat(rig)
        assert (refused.status_code, "one: it has no access to the model" in refused.text) == (503, True)
        await submit(rig)
        await rig.http.delete(MODELS_PATH, params={"model": "TINY"})
        body = {"type": "llm", "params": CHAT | {"model": "tiny"}}
        await eventually(lambda: rig.http.post(JOBS, json=body), lambda reply: reply.status_code == 404)


async def test_a_named_model_that_waits_for_its_turn_is_listed(tmp_path):
    async with server(tmp_path, beat=BEAT) as rig:
        worker = rig.make_worker(gpu={"max_memory_gb": 1.5})
        await rig.stack.enter_async_context(worker.running())
        for name in "ab":
            worker.add(rig.keys(model_id=name, alias=name.upper()))
        await until(lambda: states(rig) == {"A": "ready", "B": "idle"})
        listed = (await rig.http.get("/v1/models")).json()["data"]
        assert {each["id"].lower(): each["max_model_len"] for each in listed} == {"a": 99, "b": 98}


async def test_a_removed_models_live_answer_may_finish(tmp_path, folders):
    async with server(tmp_path, beat=BEAT) as rig:
        await lend(rig, "one", WHOLE)
        await add(rig, folders[0])
        outcome = await rig.begin(task("tiny", tokens=100, delay=0.01))
        await rig.http.delete(MODELS_PATH, params={"model": "tiny"})
        assert await outcome == (list(range(100)), None)
