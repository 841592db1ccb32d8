"""Engines on a mock server, and the real servers' programs."""

import os
import shutil

import pytest

from gpupool.engines import create_llm_engine
from tests.engines.servers.gguf_file import write_gguf
from tests.engines.servers.mock_backend import MODEL, MockBackend


@pytest.fixture
def server():
    with MockBackend() as server:
        yield server


@pytest.fixture
def load():
    """Loads an engine with the given keys."""
    engines = []

    def load(**keys):
        engines.append(create_llm_engine(keys))
        engines[-1].load_model()
        return engines[-1]

    yield load
    for engine in engines:
        engine.unload_model()


@pytest.fixture
def attach(server, load):
    return lambda backend, **keys: load(
        **{"model_id": MODEL, "server_url": server.url, "backend": backend, **keys}
    )


@pytest.fixture(scope="session")
def llama_server():
    if not (program := shutil.which("llama-server")):
        missing = "needs llama-server on PATH: install conda-forge's llama.cpp"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    return program


@pytest.fixture(scope="session")
def smol_gguf(smol, tmp_path_factory):
    return write_gguf(smol, tmp_path_factory.mktemp("gguf") / "smol.gguf")
