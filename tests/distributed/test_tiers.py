"""Engines, whole and in rings, answer from RAM and disk exactly as they do cold."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from gpupool.distributed.parcel import BadParcel, Parcel, check_step, pack, unpack
from gpupool.runtime.step import Step
from gpupool.runtime.tiers.costs import Costs
from gpupool.runtime.tiers.moves import Move, Moves, Receipt
from tests.distributed.circle import Circle, loaded, save_model
from tests.engines.scripted import run
from tests.runtime.tiny import random_ids

A, B, C = (tuple(random_ids(81, seed)) for seed in range(3))  # five full pages, and one more
SETTINGS = {"max_tokens": 6, "temperature": 0.9, "seed": 5, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(autouse=True)
def slow_prefills(monkeypatch):
    """A tiny model's may really be quicker than a restore."""
    monkeypatch.setattr(Costs, "prefilled", lambda *_: None)


def pages(count, layers=4):
    """In GB."""
    return count * layers * 16 * 256 / 2**30


def keys(data, layers=4, ram=0, disk=0.01):
    return {
        "kv_cache_gb": pages(6, layers),
        "kv_ram_gb": pages(ram, layers),
        "kv_disk_gb": disk,
        "storage_ledger": str(data),
    }


def cached(engine, reference, *prompts, **fields):
    counts = []
    for prompt in prompts:
        got, cold = run(engine, prompt, **SETTINGS, **fields), run(reference, prompt, **SETTINGS)
        assert (got.tokens, got.logprobs) == (cold.tokens, cold.logprobs)
        counts.append(got.deltas[-1].cached)
    return counts


def test_each_tier_gives_the_cold_answer_and_counts_its_hits(folder, whole, tmp_path):
    with loaded(folder, **keys(tmp_path, ram=5)) as engine:
        assert cached(engine, whole, A, A, B, A, C, B) == [0, 80, 0, 80, 0, 80]
        assert cached(engine, whole, A, C, cache_salt="another key") == [0, 0]
        stats, status = engine.get_cache_stats(), engine.get_status()
    counts = {"hits": 240, "device_hits": 80, "ram_hits": 80, "disk_hits": 80, "misses": 8 * 81 - 240}
    assert stats.items() >= counts.items()
    assert (status["ram_hits"], status["disk_hits"], status["tiers"]["pages_from_disk"]) == (80, 80, 5)
    assert stats["ram_bytes"] == stats["ram_cap_bytes"] == pages(5) * 2**30


def test_without_room_nothing_is_kept_or_written(folder, whole, tmp_path):
    with loaded(folder, kv_cache_gb=pages(6), storage_ledger=str(tmp_path)) as engine:
        assert cached(engine, whole, A, B, A) == [0, 0, 0]
    assert not (tmp_path / "kv-cache").exists()


def test_the_disk_outlasts_a_restart_but_serves_no_other_model(folder, whole, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")

    def after_restart(**more):
        with loaded(model, **keys(tmp_path) | more) as engine:
            return run(engine, A, **SETTINGS).deltas[-1].cached

    with loaded(model, **keys(tmp_path)) as engine:
        cached(engine, whole, A, B)
    with loaded(model, **keys(tmp_path)) as engine:
        assert cached(engine, whole, A) == [80]
    assert after_restart(dtype="bfloat16") == after_restart(quantization="int8") == 0
    config = (model / "config.json").read_text()
    (model / "config.json").write_text(json.dumps(json.loads(config) | {"rms_norm_eps": 0.1}))
    assert after_restart() == 0
    (model / "config.json").write_text(config)
    assert after_restart() == 80
    weights = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    assert after_restart() == 0


def test_the_broad_path_restores_too(tmp_path):
    with loaded(save_model(tmp_path / "model", "gemma3_text"), **keys(tmp_path, ram=20)) as engine:
        cold, *_, warm = (run(engine, prompt, **SETTINGS) for prompt in (A, B, C, A))
        assert engine.get_cache_stats()["ram_hits"] == 80
    assert warm.tokens == cold.tokens


def test_each_stage_keeps_its_own_layers_and_a_miss_on_one_is_prefilled(folder, whole, tmp_path):
    places = {
        "0:1": keys(tmp_path / "head", 1, ram=20),
        "1:3": keys(tmp_path / "middle", 2),
        "3:4": keys(tmp_path / "last", 1, ram=20),
    }
    with ExitStack() as stack:
        head, middle, last = engines = [
            stack.enter_context(loaded(folder, at, **own)) for at, own in places.items()
        ]
        with Circle(*engines) as circle:
            assert cached(head, whole, A, B, A) == [0, 0, 80]
            assert head.get_cache_stats()["disk_hits"] == 80  # the slowest tier that any member needed
            assert last.get_status()["tiers"]["pages_from_ram"] == 5
            middle._member.model.tiers.flush()
            files = sorted((tmp_path / "middle").rglob("*.page"), key=lambda file: file.stat().st_mtime_ns)
            assert {file.stat().st_size for file in files} == {pages(1, 2) * 2**30 + 4}
            files[-3].write_bytes(bytes(files[-3].stat().st_size))  # the third page of B
            assert cached(head, whole, B) == [32]
            assert circle.whole
        with Circle(*engines, workers=["w0", "w1", "another"]):
            assert cached(head, whole, A) == [0]
        with Circle(*engines):
            assert cached(head, whole, A) == [80]


def test_the_manuals_example_runs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "cache.md").read_text(encoding="utf-8")
    exec(page.split("```python\n")[1].split("```")[0], {})
    assert "[<Tier.RAM: 1>]\ntensor(1.)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("moves", "receipt", "problem"),
    [
        (Moves(evicted=[Move(6, bytes(32))]), Receipt(), "a page that is not here"),
        (Moves(wanted=[Move(6, bytes(32))]), Receipt(), "a page that is not here"),
        (Moves(wanted=[Move(0, b"short")]), Receipt(), "cannot be read"),
        (Moves(wanted=[Move(0, bytes(32))] * 257), Receipt(), "too many pages"),
        (Moves(wanted=[Move(0, bytes(32))]), None, "no receipt"),
        (Moves(), Receipt([7]), "cannot be read"),
        (Moves(), Receipt([], float("nan")), "cannot be read"),
    ],
)
def test_a_stage_refuses_bad_moves(moves, receipt, problem):
    data = pack(Parcel(1, Step([], [], moves=moves), torch.empty(0, 8), receipt=receipt))
    with pytest.raises(BadParcel, match=problem):
        check_step(unpack(data, 0, 8), pages=6, context=100)
