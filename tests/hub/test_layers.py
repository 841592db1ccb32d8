"""Downloading only some of a model's layers, and going on after a break."""

import json

import pytest
import torch

from gpupool.errors import AccessError
from gpupool.hub import outline_folder, weights_id
from gpupool.hub.storage import Storage, purge, used_bytes
from gpupool.runtime.checkpoint import Checkpoint
from tests.hub.mock_hub import COMMIT, NAME, refusal


def header_bytes(hub):
    weights = [data for name, data in hub.files.items() if name.endswith(".safetensors")]
    return sum(8 + int.from_bytes(data[:8], "little") for data in weights)


def assert_holds(folder, whole, layers):
    """Just those layers' tensors, with the model's own values. Returns their bytes."""
    ours, theirs = Checkpoint(folder), Checkpoint(whole)
    wanted = {
        name
        for name in theirs.shapes
        if (int(name.split(".")[2]) in layers if ".layers." in name else 0 in layers)
    }
    assert set(ours.shapes) == wanted
    assert all(torch.equal(ours.read(name), theirs.read(name)) for name in wanted)
    return sum(ours.read(name).nbytes for name in wanted)


@pytest.mark.parametrize("layers", [range(2), range(1, 3), range(3, 4)])
def test_only_a_ranges_own_bytes_are_downloaded(tiny_hub, fetch, tiny, layers):
    folder = fetch(NAME, layers=layers)
    assert tiny_hub.sent == assert_holds(folder, tiny, layers) + header_bytes(tiny_hub)
    assert weights_id(folder) == weights_id(tiny)
    assert outline_folder(folder) == outline_folder(tiny)
    assert (folder / "tokenizer.json").exists()


def test_a_moved_boundary_costs_only_the_new_layers_and_then_no_request(tiny_hub, fetch, inspect, tiny):
    before = assert_holds(fetch(NAME, layers=range(1, 3)), tiny, range(1, 3))
    tiny_hub.sent = 0
    folder = fetch(NAME, layers=range(2, 4))
    assert tiny_hub.sent == assert_holds(folder, tiny, range(1, 4)) - before
    tiny_hub.stop()
    assert fetch(NAME, layers=range(1, 4)) == fetch(str(folder), layers=range(1, 2)) == folder
    assert inspect(NAME).layers == 4
    assert "lacks head.safetensors" in refusal(fetch, str(folder))


def test_a_whole_copy_or_a_folder_needs_no_download(tiny_hub, fetch, tiny):
    whole = fetch(NAME, layers=range(4))
    tiny_hub.stop()
    assert fetch(NAME) == fetch(NAME, layers=range(1, 2), max_weight_bytes=200_000) == whole
    assert fetch(str(tiny), layers=range(1, 2), max_weight_bytes=200_000) == tiny


def test_a_mirror_that_knows_no_ranges_still_serves(tiny_hub, fetch, tiny):
    tiny_hub.ranges = False
    assert_holds(fetch(NAME, layers=range(1, 3)), tiny, range(1, 3))


@pytest.mark.parametrize("layers", [None, range(3)])
def test_a_broken_download_goes_on_where_it_stopped(tiny_hub, fetch, tiny, tmp_path, layers):
    tiny_hub.cut_after, storage, seen = 150_001, Storage(tmp_path / "data"), []
    assert "Cannot reach" in refusal(fetch, layers=layers, storage=storage)
    kept = sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors*") if "index" not in file.name)
    assert used_bytes(storage.folder) >= kept > 10_000
    tiny_hub.cut_after, tiny_hub.sent = None, 0
    folder = fetch(NAME, layers=layers, storage=storage, progress=lambda *sizes: seen.append(sizes))
    size = assert_holds(folder, tiny, layers or range(4))
    assert tiny_hub.sent < size - kept + 3 * header_bytes(tiny_hub)
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1] >= size  # of the whole download, with what the first try fetched
    assert not list(tmp_path.rglob("*.partial"))


def test_bytes_that_fail_their_checksum_are_not_kept(hub, fetch):
    send = hub.send
    hub.send = lambda exchange, name, headers: (
        exchange.reply(b"x" * 1000) if name == "model.safetensors" else send(exchange, name, headers)
    )
    assert "wrong checksum" in refusal(fetch)
    hub.send = send
    assert (fetch(NAME) / "model.safetensors").read_bytes() == hub.files["model.safetensors"]


def test_what_cannot_be_cut_is_refused_by_name(tiny_hub, fetch, tmp_path):
    assert "has 4 layers, so it has no range 2:5" in refusal(fetch, layers=range(2, 5))
    assert "too large" in refusal(fetch, layers=range(2), max_weight_bytes=200_000)
    config = json.loads(tiny_hub.files["config.json"]) | {"model_type": "lfm2"}
    tiny_hub.files["config.json"] = json.dumps(config).encode()
    assert "the lfm2 family cannot be split" in refusal(fetch, layers=range(2), cache_dir=tmp_path / "other")


def test_at_the_cap_a_models_other_layers_make_way(tiny_hub, fetch, tiny, tmp_path):
    storage = Storage(tmp_path / "data", 200_000)
    assert "Raise storage.max_gb" in refusal(fetch, layers=range(1, 3), storage=storage)
    fetch(NAME, layers=range(1, 2), storage=storage)
    folder = fetch(NAME, layers=range(2, 3), storage=storage)
    assert assert_holds(folder, tiny, range(2, 3)) < used_bytes(storage.folder) <= 200_000
    assert purge(storage.folder) > 100_000
    assert not list(folder.iterdir())


def test_at_the_cap_unused_models_make_way_and_others_stay(tmp_path):
    files = [tmp_path / f"models--acme--{name}" / "snapshots" / COMMIT / "w" for name in "abcd"]
    storage = Storage(tmp_path / "data", 300, keep=["acme/a"])
    for file in files[:3]:
        storage.claim("m", {file: 100})
        file.parent.mkdir(parents=True)
        file.write_bytes(bytes(100))
    assert "Raise storage.max_gb" in refusal(lambda name: storage.claim(name, {files[3]: 201}))
    assert used_bytes(storage.folder) == 300
    storage.claim("m", {files[3]: 100})
    assert files[0].exists()
    assert used_bytes(storage.folder) == 200
    next(file for file in files if not file.exists()).write_bytes(b"the owner's own")
    assert used_bytes(storage.folder) == 200


def test_at_the_cap_a_pool_models_earlier_revision_makes_way_but_not_one_that_the_owner_named(tmp_path):
    old, new = (tmp_path / "models--acme--a" / "snapshots" / commit / "w" for commit in "12")
    storage = Storage(tmp_path / "data", 150)
    storage.claim("m", {old: 100})
    old.parent.mkdir(parents=True)
    old.write_bytes(bytes(100))
    assert "Raise storage.max_gb" in refusal(lambda name: storage.claim(name, {new: 100}))
    storage._replace(keep=["acme/a"]).claim("m", {new: 100})
    assert not old.exists()


def test_at_the_cap_layers_make_way_for_their_whole_model(tiny_hub, fetch, tiny, tmp_path):
    storage = Storage(tmp_path / "data", sum(map(len, tiny_hub.files.values())) + 50_000)
    fetch(NAME, layers=range(1, 3), storage=storage)
    assert_holds(fetch(NAME, storage=storage), tiny, range(4))
    assert used_bytes(storage.folder) <= storage.max_bytes


@pytest.mark.parametrize(
    ("begun", "wanted"), [(None, range(1, 4)), (range(3), range(3, 4)), (range(3), None)]
)
def test_at_the_cap_an_unfinished_download_makes_way_for_another_form(
    tiny_hub, fetch, tiny, tmp_path, begun, wanted
):
    needed = Storage(tmp_path / "measure")
    fetch(NAME, layers=wanted, storage=needed, cache_dir=tmp_path / "elsewhere")
    tiny_hub.cut_after, storage = 150_001, Storage(tmp_path / "data")
    assert "Cannot reach" in refusal(fetch, layers=begun, storage=storage)
    tiny_hub.cut_after, storage = None, storage._replace(max_bytes=used_bytes(needed.folder) + 20_000)
    assert_holds(fetch(NAME, layers=wanted, storage=storage), tiny, wanted or range(4))


def test_the_cap_counts_the_tokenizers_copy_beside_the_layers(tiny_hub, fetch, tmp_path):
    tiny_hub.files["tokenizer.json"] = b" " * 500_000
    assert "Raise storage.max_gb" in refusal(fetch, layers=range(1, 2), storage=Storage(tmp_path, 900_000))


def test_a_mirror_that_sends_short_ranges_is_asked_for_the_rest(tiny_hub, fetch, tiny):
    tiny_hub.longest_range = 50_000
    assert_holds(fetch(NAME, layers=range(1, 3)), tiny, range(1, 3))


def test_a_model_is_sized_from_its_headers_alone(tiny_hub, inspect, tiny):
    outline = inspect(NAME)
    assert tiny_hub.sent == header_bytes(tiny_hub)
    assert (outline.kind, outline.revision, outline.whole_only) == ("llm", COMMIT, None)
    assert outline.footprint() == outline_folder(tiny).footprint()
    assert outline.download_bytes == sum(
        len(data) for name, data in tiny_hub.files.items() if "index" not in name
    )


def test_a_gated_model_is_told_from_other_failures(tiny_hub, inspect):
    tiny_hub.token = "another"
    with pytest.raises(AccessError, match="is gated"):
        inspect(NAME)
