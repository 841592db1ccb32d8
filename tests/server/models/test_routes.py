"""The pool's models through the admin's routes, on real workers with scripted engines."""

import asyncio
import hashlib
import json
import shutil
from unittest.mock import Mock

import pytest

from gpupool.protocol.pool_models import MODELS_PATH, PLAN_PATH, UNLOAD_PATH
from gpupool.worker.control import request
from tests.runtime.tiny import LAYERS, save_tiny
from tests.server.rig import server, task, until

WHOLE, HALF = 1.0, 0.00055  # GB. The model's weights and one context take 0.00077
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("Tiny 模型"), "llama", {"tie_word_embeddings": True})


@pytest.fixture(autouse=True)
def scripted(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRIPTED_LAYERS", str(LAYERS))
    monkeypatch.setenv("SCRIPTED_FOLDER", str(tmp_path))


async def lend(rig, name, gb, **traits):
    worker = rig.make_worker(name, gpu={"max_memory_gb": gb}, **traits)
    await rig.stack.enter_async_context(worker.running())
    worker.serve_pool()
    await until(lambda: any(w.worker == name and w.status.capacity for w in rig.dispatcher.pool.workers))


async def add(rig, folder, **options):
    reply = await rig.http.post(MODELS_PATH, json={"model": str(folder), "alias": "Tiny"} | options)
    return reply.raise_for_status().json()


def view(rig):
    return rig.dispatcher.pool.listed["tiny"]


async def chat(rig, **headers):
    body = CHAT | {"model": "TINY"}
    return await rig.http.post("/v1/chat/completions", json=body, headers=headers)


async def test_a_whole_model_is_listed_loaded_by_a_request_unloaded_and_removed(tmp_path, folder):
    async with server(tmp_path) as rig:
        await asyncio.gather(lend(rig, "big", WHOLE), lend(rig, "small", HALF))
        plan = await add(rig, folder, context=100)
        assert ([each["worker"] for each in plan["parts"]], plan["context"]) == (["big"], 100)
        assert [each["worker"] for each in plan["passed_over"]] == ["small"]
        listed = (await rig.http.get("/v1/models")).json()["data"]
        assert {(each["id"], each["max_model_len"]) for each in listed} == {(str(folder), 100), ("Tiny", 100)}
        assert (await rig.http.post("/api/v1/invites")).json()["model"] is None
        await until(lambda: view(rig).parts[0].state == "idle")
        assert not rig.journal("loading")

        assert (await chat(rig)).headers["X-Gpupool-Route"] == "big"
        (await rig.http.post(UNLOAD_PATH, json={"model": "tiny"})).raise_for_status()
        await until(lambda: view(rig).parts[0].state == "idle")
        job = await rig.http.post("/api/v1/jobs/sync", json={"type": "llm", "params": CHAT})
        assert (job.json()["status"], len(rig.journal("loading"))) == ("completed", 2)

        (await rig.http.delete(MODELS_PATH, params={"model": "tiny"})).raise_for_status()
        await until(lambda: not rig.offers("big"))
        assert (await chat(rig)).status_code == 404
        log = [each["action"] for each in (await rig.http.get("/api/v1/audit")).json()]
        assert [each for each in log if "model" in each] == ["model.remove", "model.unload", "model.add"]


async def test_a_kept_model_that_a_request_brought_back_from_an_unload_is_kept_again(tmp_path, folder):
    async with server(tmp_path) as rig:
        await lend(rig, "big", WHOLE)
        await add(rig, folder, keep_loaded=True)
        await until(lambda: view(rig).state == "ready")
        (await rig.http.post(UNLOAD_PATH, json={"model": "tiny"})).raise_for_status()
        await until(lambda: view(rig).parts[0].state == "idle")
        assert (await chat(rig)).status_code == 200
        async with asyncio.timeout(20):
            while (await rig.server.registry.models())[0].unloaded_at:  # noqa: ASYNC110 (it is in the database)
                await asyncio.sleep(0.01)
    async with server(tmp_path) as rig:
        await lend(rig, "rebooted", WHOLE)
        await until(lambda: len(rig.journal("loading")) == 3)


async def test_a_fault_in_placement_is_logged_once_and_stops_no_answer(tmp_path, folder, monkeypatch, caplog):
    async with server(tmp_path) as rig:
        await lend(rig, "big", WHOLE)
        await add(rig, folder, keep_loaded=True)
        await until(lambda: view(rig).state == "ready")
        with monkeypatch.context() as patch:
            patch.setattr("gpupool.server.models.reconciler.decide", fault := Mock(side_effect=KeyError))
            await until(lambda: fault.call_count > 2)
            assert (await chat(rig)).status_code == 200
            await rig.server.registry.remove("tiny")
        await until(lambda: not rig.offers("big"))
    assert caplog.text.count("placing them fails") == 1


async def test_a_split_model_moves_to_its_stand_in_though_the_bus_drops_the_first_of_everything(
    tmp_path, folder
):
    async with server(tmp_path) as rig:
        await asyncio.gather(*(lend(rig, name, HALF) for name in "abc"))
        seen = []

        def first_time(message):
            kind = type(getattr(message, "frame", message)).__name__
            if kind in ("Assign", "Catalogue") and message not in seen:
                seen.append(message)
                return True
            return False

        rig.bus.drops = first_time
        await add(rig, folder)
        await until(
            lambda: view(rig).state == "ready" and {each.state for each in view(rig).parts} == {"ready"}
        )
        route = [each.worker for each in view(rig).rings[0].members]
        assert (await chat(rig)).json()["gpupool"] == {"route": route, "recoveries": 0}
        workers = (await rig.http.get("/api/v1/workers")).json()
        assert [each["loaded_models"] for each in workers] == [[str(folder)]] * 3

        (spare,) = [each for each in view(rig).parts if each.stand_in]
        (lost,) = [each.worker for each in view(rig).rings[0].members if each.layers == spare.layers]
        async with rig.run(task("tiny", tokens=200, delay=0.01)) as stream:
            await asyncio.to_thread(request, rig.data(lost), "pause")
            tokens = [delta.tokens[0] async for output in stream for delta in output.deltas]
        assert (tokens, stream.recoveries) == (list(range(200)), 1)
        assert stream.route == tuple(spare.worker if name == lost else name for name in route)
        assert len(rig.journal("loading")) == 3


async def test_a_ring_that_needs_a_guest_serves_only_keys_that_allow_guests(tmp_path, folder):
    async with server(tmp_path) as rig:
        await asyncio.gather(lend(rig, "member", HALF), lend(rig, "stranger", HALF, guest=True))
        await add(rig, folder)
        key = (await rig.http.post("/api/v1/keys", json={"allow_guests": True})).json()["key"]
        allowed = await chat(rig, Authorization=f"Bearer {key}")
        assert sorted(allowed.json()["gpupool"]["route"]) == ["member", "stranger"]
        refused = await chat(rig)
        assert (refused.status_code, "does not allow guests" in refused.text) == (503, True)


async def test_a_model_outlives_the_server_and_a_job_waits_until_it_has_a_worker(tmp_path, folder):
    async with server(tmp_path) as rig:
        assert not (await add(rig, folder))["fits"]
        refused = await chat(rig)
        assert (refused.status_code, "No worker is linked" in refused.text) == (503, True)
        job = (await rig.http.post("/api/v1/jobs", json={"type": "llm", "params": CHAT})).json()["job_id"]
    async with server(tmp_path) as rig:
        await asyncio.gather(lend(rig, "a", HALF), lend(rig, "b", HALF))
        done = (await rig.http.get(f"/api/v1/jobs/{job}", params={"wait": 50})).json()
        assert (done["status"], done["result"]["response"]) == ("completed", "0 1 2 ")


@pytest.mark.parametrize("path", [MODELS_PATH, PLAN_PATH])
async def test_a_mistake_is_refused_with_its_cause_and_stores_nothing(tmp_path, folder, path):
    mistakes = [
        ({"model": ""}, "model"),
        ({"model": str(tmp_path / "nowhere")}, "neither a folder nor a hub id"),
        ({"model": str(tmp_path)}, "config.json"),
        ({"model": "a\0b"}, "printable"),
        ({"model": "/" + "x" * 500}, "x" * 20),
        ({"model": "acme/tiny:Q4_0"}, "safetensors only"),
        ({"alias": "two\nlines"}, "alias"),
        ({"type": "music"}, "type"),
        ({"context": 0}, "context"),
        ({"quantization": "fp8"}, "fp8"),
        ({"revision": "v2"}, "no revisions"),
        ({"draft": str(tmp_path / "nowhere")}, "neither a folder nor a hub id"),
        ({"draft": str(folder), "type": "embedding"}, "cannot check drafts"),
        ({"keep_laoded": True}, "keep_laoded"),
    ]
    async with server(tmp_path / "pool") as rig:
        for fields, cause in mistakes:
            reply = await rig.http.post(path, json={"model": str(folder)} | fields)
            assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text
        assert (await rig.http.post(UNLOAD_PATH, json={"model": "tiny"})).status_code == 404
        assert await rig.server.registry.models() == ()


async def test_a_draft_model_is_stored_and_counted_and_only_the_head_is_given_it(tmp_path, folder):
    draft = save_tiny(tmp_path / "draft", "llama", {"num_hidden_layers": 1, "tie_word_embeddings": True})
    async with server(tmp_path) as rig:
        alone = [
            (await rig.http.post(PLAN_PATH, json={"model": str(each)})).json() for each in (folder, draft)
        ]
        both = await add(rig, folder, draft=str(draft))
        for size in ("memory_bytes", "download_bytes"):
            assert both[size] == sum(each[size] for each in alone)
    async with server(tmp_path) as rig:
        await asyncio.gather(lend(rig, "a", 1.2 * HALF), lend(rig, "b", 1.2 * HALF))
        await until(lambda: "tiny" in rig.dispatcher.pool.listed and view(rig).state != "unavailable")
        assert (await chat(rig)).status_code == 200
        assert view(rig).draft == str(draft)
        (model,) = await rig.server.registry.models()
        url = model.assignment(None, None, None, False).draft.served
        token = {"Authorization": f"Bearer {rig.server.enrolment.trust('one')}"}
        weights = (draft / "model.safetensors").read_bytes()
        served = await rig.http.get(f"{url}/{hashlib.sha256(weights).hexdigest()}", headers=token)
        assert served.content == weights
    loads = [json.loads(bytes.fromhex(each)) for each in rig.journal("keys")]
    head, stage = sorted(loads, key=lambda keys: keys["layers"])
    assert (head["draft_model_id"], stage.get("draft_model_id")) == (str(draft), None)


async def test_a_name_stands_for_one_model_and_adding_again_changes_the_options(tmp_path, folder):
    async with server(tmp_path) as rig:
        await add(rig, folder)
        other = shutil.copytree(folder, tmp_path / "other")
        assert (
            await rig.http.post(MODELS_PATH, json={"model": str(other), "alias": "TINY"})
        ).status_code == 409
        await add(rig, folder, context=64, keep_loaded=True)
        (listed,) = (await rig.http.get(MODELS_PATH)).json()
        assert (listed["context"], listed["keep_loaded"]) == (64, True)


async def test_a_folders_listed_files_go_to_workers_alone_and_only_while_unchanged(tmp_path, folder):
    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / "notes.txt").write_text("private")
    async with server(tmp_path) as rig:
        await add(rig, folder)
        (model,) = await rig.server.registry.models()
        url = model.assignment(None, None, None, False).served
        token = {"Authorization": f"Bearer {rig.server.enrolment.trust('one')}"}
        files = {
            each["name"]: each["sha256"]
            for each in (await rig.http.get(f"{url}/manifest", headers=token)).json()
        }
        weights, data = f"{url}/{files['model.safetensors']}", (folder / "model.safetensors").read_bytes()
        assert "notes.txt" not in files

        assert (await rig.http.get(weights, headers=token | {"Range": "bytes=8-19"})).content == data[8:20]
        digest = await rig.http.get(f"{weights}/digest", params={"start": 8, "end": 20}, headers=token)
        assert digest.text == hashlib.sha256(data[8:20]).hexdigest()
        for name in ("notes.txt", hashlib.sha256(b"private").hexdigest()):
            assert (await rig.http.get(f"{url}/{name}", headers=token)).status_code == 404
        for headers in ({}, {"Authorization": ""}):  # the admin's key, and none
            assert (await rig.http.get(weights, headers=headers)).status_code == 401
        assert (await rig.http.get(MODELS_PATH, headers=token)).status_code == 401

        (folder / "model.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        changed = await rig.http.get(weights, headers=token)
        assert (changed.status_code, "add the model again" in changed.text) == (409, True)


async def test_a_folder_that_was_moved_and_added_again_is_served_from_its_new_place(tmp_path, folder):
    folder = shutil.copytree(folder, tmp_path / "model")
    async with server(tmp_path) as rig:
        await add(rig, folder)
        moved = folder.rename(tmp_path / "moved")
        await add(rig, moved, alias="moved")
        url = (await rig.server.registry.models())[-1].served
        token = {"Authorization": f"Bearer {rig.server.enrolment.trust('one')}"}
        weights = (moved / "model.safetensors").read_bytes()
        served = await rig.http.get(f"{url}/{hashlib.sha256(weights).hexdigest()}", headers=token)
        assert served.content == weights
