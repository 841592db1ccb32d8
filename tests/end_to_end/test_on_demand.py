"""The pool's models on one real worker, through the commands. Each test builds on those before it."""

import json
import shutil
import string
import time

import pytest

from gpupool.hub import outline_folder
from tests.distributed.circle import loaded, save_model
from tests.end_to_end.forking import forking
from tests.end_to_end.pool import pool
from tests.engines.tiny import ID
from tests.hub.mock_hub import NAME, MockHub

GB = 2**30
LETTERS = {str(ID[letter]): 100 for letter in string.ascii_letters}  # so that no stray byte hides a token
CHAT = {"messages": [{"role": "user", "content": "Hello world"}], "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(folder):
    with loaded(folder) as engine:
        return engine.inference(CHAT | {"logit_bias": LETTERS})["response"]


@pytest.fixture(scope="module")
def hub(folder):
    with MockHub() as hub:
        hub.files, hub.token = {file.name: file.read_bytes() for file in folder.iterdir()}, "hf_right"
        yield hub
        hub.flowing.set()


@pytest.fixture(scope="module")
def it(tmp_path_factory, folder, hub):
    """Its worker has memory for two of the models, and disk for three."""
    outline = outline_folder(folder)
    env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.token, "HF_HOME": "hf"}
    with forking() as engine, pool(tmp_path_factory.mktemp("pool"), env=env, load_wait=300) as it:
        storage = {"GPU_MAX_STORAGE_GB": str(3.5 * outline.download_bytes / GB)}
        it.lend("attic", 2.5 * outline.footprint().need() / GB, env=env | storage, engine=engine).wait_ready()
        yield it


def run(place, *words):
    done = place.command(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def ask(it, model):
    create = it.server.sdk.with_options(timeout=300).chat.completions.create
    return create(model=model, **CHAT, logit_bias=LETTERS).choices[0].message.content


def add_copy(it, folder, alias, **options):
    copy = shutil.copytree(folder, it.folder / f"my {alias} 模型", dirs_exist_ok=True)
    body = {"model": str(copy), "alias": alias} | options
    it.server.admin.post("/api/v1/models", json=body).raise_for_status()


def until(it, **states):
    def seen():
        time.sleep(0.1)
        return {each["alias"]: each["state"] for each in it.server.admin.get("/api/v1/models").json()}

    it.workers[0].wait_for(lambda: seen() == states)


def test_a_download_shows_in_status_stops_with_a_pause_and_goes_on_where_it_was(it, hub, expected):
    (worker,), size = it.workers, len(hub.files["model.safetensors"])
    hub.cut_after = size // 2
    hub.flowing.clear()
    assert "Context:  1,024 tokens" in run(it, "model", "add", NAME, "--alias", "Hub")
    worker.wait_for(lambda: any(file.stat().st_size > size // 3 for file in worker.folder.rglob("*.partial")))
    assert "downloading, " in run(it, "status")
    assert "Hub: downloading, " in run(worker, "status", "--local")

    run(worker, "pause")
    assert not worker.children()
    hub.cut_after, hub.sent = None, 0
    hub.flowing.set()
    run(worker, "resume")
    until(it, Hub="idle")
    assert 0 < hub.sent < size * 2 / 3
    assert ask(it, "hUB") == ask(it, NAME.upper()) == expected


def test_models_from_the_servers_folders_share_the_memory_and_take_turns(it, folder, expected):
    for alias in "ab":
        add_copy(it, folder, alias)
    until(it, Hub="ready", a="idle", b="idle")
    for name in ("a", "hub", "b"):
        assert ask(it, name) == expected
    until(it, Hub="ready", a="idle", b="ready")
    assert [each["context"] for each in it.workers[0].view["engines"]] == [1024, 1024]


def test_a_model_past_the_storage_cap_waits_for_a_removed_ones_room(it, folder, expected):
    add_copy(it, folder, "c", keep_loaded=True)
    until(it, Hub="ready", a="idle", b="ready", c="unavailable")
    assert "Raise storage.max_gb" in run(it, "model", "list")

    (it.server.folder / "A").mkdir()  # the alias is meant, and not this
    run(it, "model", "remove", "A")
    it.server.admin.post("/api/v1/models/unload", json={"model": "B"}).raise_for_status()
    until(it, Hub="ready", b="idle", c="unavailable")
    add_copy(it, folder, "c", keep_loaded=True)
    until(it, Hub="ready", b="idle", c="ready")
    assert ask(it, "C") == expected
    disk = json.loads(run(it.workers[0], "status", "--local", "--json"))["disk_bytes"]
    assert disk == pytest.approx(3 * outline_folder(folder).download_bytes, rel=0.05)


def test_a_gated_model_says_whose_token_is_needed(it, hub):
    hub.token = "hf_another"
    refused = it.command("model", "add", NAME, "--revision", "v1")
    (line,) = refused.stderr.splitlines()
    assert (refused.returncode, "is gated" in line, "each worker its own" in line) == (1, True, True)
