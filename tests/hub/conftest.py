"""A mock hub for the tests of downloads."""

from functools import partial

import pytest

from gpupool.hub import fetch_model, inspect_model
from tests.hub.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
        monkeypatch.setattr("gpupool.hub.transfer._PAUSES", (0, 0))
        yield hub


@pytest.fixture
def fetch(hub, tmp_path):
    return partial(fetch_model, cache_dir=tmp_path / "cache")


@pytest.fixture
def inspect(hub, tmp_path):
    return partial(inspect_model, cache_dir=tmp_path / "cache")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama of four layers, in several files whose boundaries fall inside layers."""
    from tests.runtime.tiny import save_tiny

    folder = save_tiny(tmp_path_factory.mktemp("tiny"), "llama", {}, max_shard_size="200KB")
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def tiny_hub(hub, tiny):
    hub.files = {file.name: file.read_bytes() for file in tiny.iterdir()}
    return hub
