"""Engines on a scripted runner."""

import pytest

from gpupool.engines import LLMEngine
from tests.engines.scripted import ScriptedRunner
from tests.engines.tiny import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def runner():
    return ScriptedRunner()


@pytest.fixture
def start(tiny, runner, monkeypatch):
    """Loads an engine with the given keys."""
    started = []

    def start(folder=tiny, runner=runner, **keys):
        def load_runner(folder, options):
            runner.options = options
            return runner

        monkeypatch.setattr("gpupool.engines.native.engine.load_runner", load_runner)
        engine = LLMEngine({"model_id": str(folder), **keys})
        engine.load_model()
        started.append((engine, runner))
        return engine

    yield start
    for engine, its_runner in started:
        its_runner.free()
        engine.unload_model()


@pytest.fixture
def engine(start):
    return start()
