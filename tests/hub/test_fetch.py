"""Downloading a model: which files, how often, and what each failure says."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from gpupool.hub import weights_id
from gpupool.hub.storage import Storage, purge, used_bytes
from tests.host.liveness import wait_until
from tests.hub.mock_hub import COMMIT, NAME, refusal

SHARDS = {"model-1-of-2.safetensors": b"one", "model-2-of-2.safetensors": b"two"}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()}


def shard(hub):
    del hub.files["model.safetensors"]
    hub.files |= SHARDS | INDEX


def write(folder, files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def test_only_what_loading_needs_is_downloaded(hub, fetch):
    shard(hub)
    hub.files |= {"chat_template.jinja": b"t", "merges.txt": b"m"}
    needed = sorted(hub.files)
    spare = "README.md onnx/model.onnx onnx/config.json original/tokenizer.model consolidated.safetensors"
    spare += " pytorch_model.bin model-1-of-9.safetensors q4.gguf modeling.py trainer_state.json"
    hub.files |= {name: name.encode() for name in spare.split()}
    folder = fetch(NAME, allow_pickle=True)
    assert sorted(hub.downloads) == sorted(file.name for file in folder.iterdir()) == needed
    assert (fetch(NAME, allow_code=True) / "modeling.py").exists()


def test_pickled_weights_need_leave(hub, fetch):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")
    assert "only pickled weights" in refusal(fetch)
    assert (fetch(NAME, allow_pickle=True) / "pytorch_model.bin").exists()
    assert "only pickled weights" in refusal(fetch)


@pytest.mark.parametrize("revision", [None, "v1", COMMIT])
@pytest.mark.parametrize("listing_kept", [True, False])
def test_a_cached_model_costs_no_request(hub, fetch, revision, listing_kept, tmp_path):
    shard(hub)
    folder = fetch(NAME, revision=revision)
    # A copy, because the library remembers listings by their path.
    cache = shutil.copytree(tmp_path / "cache", tmp_path / "copy", symlinks=True)
    if not listing_kept:
        shutil.rmtree(next(cache.glob("models--*/trees")))
    hub.requests.clear()
    assert fetch(NAME, revision=revision, cache_dir=cache) == cache / folder.relative_to(tmp_path / "cache")
    assert hub.requests == []


@pytest.mark.parametrize("lost", ["model-2-of-2.safetensors", "tokenizer.json", *INDEX])
def test_a_broken_download_is_finished_and_never_taken_for_whole(hub, fetch, lost):
    shard(hub)
    hub.refuse[lost] = ({}, 403)
    for _ in range(2):
        assert "403" in refusal(fetch)
    hub.refuse.clear()
    fetch(NAME)
    assert sorted(hub.downloads) == sorted(hub.files)


def test_a_truncated_file_is_downloaded_again(hub, fetch):
    weights = fetch(NAME) / "model.safetensors"
    weights.write_bytes(b"w")
    fetch(NAME)
    assert weights.read_bytes() == hub.files["model.safetensors"]


def test_too_large_is_refused_before_the_weights_are_downloaded(hub, fetch):
    assert "too large" in refusal(fetch, max_weight_bytes=999)
    assert hub.downloads == ["config.json"]
    fetch(NAME, max_weight_bytes=1000)
    assert "too large" in refusal(fetch, max_weight_bytes=999)


def test_a_disk_without_room_is_refused_before_the_download(hub, fetch, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=999))
    assert "storage.models_dir" in refusal(fetch)
    assert hub.downloads == ["config.json"]


def test_the_room_that_the_cap_will_free_counts_as_room_on_the_disk(fetch, monkeypatch, tmp_path):
    storage, old = Storage(tmp_path / "data", 1500, keep=[]), tmp_path / "models--a--b/snapshots/1/w"
    storage.claim("old", {old: 1400})
    old.parent.mkdir(parents=True)
    old.write_bytes(bytes(1400))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200))
    assert (fetch(NAME, storage=storage) / "model.safetensors").exists()
    assert not old.exists()


def test_a_new_revision_needs_no_room_for_weights_that_it_shares(hub, fetch, monkeypatch, tmp_path):
    storage = Storage(tmp_path / "data", 1500)
    folder = fetch(NAME, storage=storage)
    earlier = folder.rename(folder.with_name("earlier"))
    storage.record(earlier.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200))
    assert (fetch(NAME, storage=storage) / "model.safetensors").read_bytes() == hub.files["model.safetensors"]
    assert hub.downloads.count("model.safetensors") == 1
    assert purge(storage.folder) >= 1000


def test_a_disk_that_fills_up(fetch, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("huggingface_hub.file_download.http_get", full)
    assert "no room" in refusal(fetch)


def test_a_cache_that_cannot_be_written(fetch, tmp_path):
    (tmp_path / "cache").touch()
    assert "a folder that you can write to" in refusal(fetch)


def test_missing_gated_and_wrong_revision(hub, fetch, monkeypatch):
    assert "check the spelling" in refusal(fetch, "acme/tinny")
    assert "no revision 'v2'" in refusal(fetch, revision="v2")
    hub.token = "hf_accepted"
    assert "is gated" in refusal(fetch)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    fetch(NAME)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["q4.gguf"], "only GGUF"),
        (["config.json", "q4.gguf"], "only GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "adapter"),
        (["config.json", "model.onnx"], "no model.safetensors"),
        (["model.safetensors"], "no config.json"),
        (["config.json", *INDEX], "damaged"),
    ],
)
def test_no_usable_weights(hub, fetch, tmp_path, files, cause):
    hub.files = {name: name.encode() for name in files}
    assert cause in refusal(fetch)
    assert cause in refusal(fetch, write(tmp_path / "local", hub.files).name)


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        ((b"<html>Sign in to the Wi-Fi</html>",), "HF_ENDPOINT"),
        (([],), "HF_ENDPOINT"),
        (({}, 503), "try again later"),
    ],
)
def test_an_endpoint_that_is_no_hub(hub, fetch, reply, advice):
    hub.refuse[""] = reply
    assert advice in refusal(fetch)


def test_an_unreachable_hub(hub, fetch):
    hub.stop()
    assert f"Cannot reach {hub.url}" in refusal(fetch)


def test_folders_and_mistyped_names_cost_no_request(hub, fetch, tmp_path):
    folder = write(tmp_path / "my model", {"config.json": b"{}"} | INDEX | SHARDS)
    assert fetch("my model") == folder
    assert "did you mean my model?" in refusal(fetch, "./my modle")
    assert "name the model's folder" in refusal(fetch, "my model/config.json")
    assert "is a URL" in refusal(fetch, f"{hub.url}/{NAME}")
    assert "GGUF" in refusal(fetch, f"{NAME}:Q4_K_M")
    for name in ("", "~nobody-at-all/x", "a/b/c", "a\0b", "C:\\models\\x"):
        assert "neither a folder nor a hub id" in refusal(fetch, name)
    (folder / "model-2-of-2.safetensors").unlink()
    assert "lacks model-2-of-2.safetensors" in refusal(fetch, "my model")
    assert hub.requests == []


def test_a_mirror_and_token_in_dotenv_serve_large_files_with_progress(hub, tmp_path):
    hub.token = "hf_from_dotenv"
    hub.files["model.safetensors"] = bytes(12 * 2**20)
    (tmp_path / ".env").write_text(f"HF_ENDPOINT={hub.url}/\nHF_TOKEN={hub.token}\nHF_HOME=home\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    code = f"""
import os, gpupool, gpupool.hub
gpupool.load_config()
assert os.environ["HF_ENDPOINT"].startswith("{hub.url}")
print(gpupool.hub.fetch_model("{NAME}"))
"""
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(str(tmp_path / "home"))
    assert "model.safetensors" in hub.downloads
    assert "(12 MB)" in done.stderr
    assert "100%" in done.stderr


def test_weights_id_follows_the_bytes_and_nothing_else(hub, fetch, tmp_path):
    shard(hub)
    copy = write(tmp_path / "copy", hub.files | {"notes.txt": b"mine"})
    assert weights_id(fetch(NAME)) == weights_id(copy) == weights_id(copy)
    changed = copy / "model-2-of-2.safetensors"
    changed.write_bytes(b"TWO")
    os.utime(changed, (1, 1))
    assert weights_id(copy) != weights_id(fetch(NAME))


def test_only_our_own_downloads_count_and_are_purged(hub, fetch, tmp_path):
    theirs = fetch(NAME)
    (theirs / "model.safetensors").resolve().unlink()
    (theirs / "model.safetensors").unlink(missing_ok=True)
    data, size = tmp_path / "data", len(hub.files["model.safetensors"])
    assert "Raise storage.max_gb" in refusal(fetch, storage=Storage(data, size - 1))
    assert used_bytes(data) == 0

    folder = fetch(NAME, storage=Storage(data, size))
    assert used_bytes(data) == size
    assert purge(data) == size
    assert {file.name for file in folder.iterdir()} == set(hub.files) - {"model.safetensors"}
    assert used_bytes(data) == purge(data) == 0


@pytest.mark.parametrize("purged", [False, True])
def test_what_a_killed_download_left_is_purged_or_finished_and_a_running_one_is_spared(
    hub, fetch, tmp_path, purged
):
    cache, data, answer, killed = tmp_path / "cache", tmp_path / "data", hub.answer, threading.Event()

    def stall(exchange):
        weights = exchange.command == "GET" and exchange.path.endswith("model.safetensors")
        return killed.wait(300) if weights and not killed.is_set() else answer(exchange)

    def partials():
        return list(cache.rglob("*.partial"))

    hub.answer = stall
    program = (
        "from pathlib import Path; from gpupool.hub import fetch_model, storage\n"
        f"fetch_model({NAME!r}, cache_dir=Path('cache'), storage=storage.Storage(Path('data')))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as download:
        try:
            wait_until(partials)
            shutil.copytree(data, tmp_path / "another")
            purge(tmp_path / "another")
            assert partials()
        finally:
            download.kill()
            killed.set()
    assert partials()
    purge(data) if purged else fetch(NAME)
    assert not partials()
