"""What every one-shot engine does, on a model that follows its tasks' texts."""

import threading

import pytest
import torch

from gpupool.config import EmbeddingConfig
from gpupool.engines import TaskError
from gpupool.engines.oneshot import model
from gpupool.engines.oneshot.engine import OneShotEngine
from gpupool.engines.oneshot.loop import Breakdown
from gpupool.protocol.events import Accepted, Output
from gpupool.protocol.media import Embeddings, EmbedTask, RerankTask
from tests.engines.oneshot.events import Watched

DONE = Embeddings((bytes(4),), 1)


class Obedient(model.OneShotModel):
    task_type = EmbedTask
    max_batch = 3

    def __init__(self):
        self.steps, self.began, self.go = [], threading.Event(), threading.Event()

    def step(self, runs):
        self.steps.append(orders := [run.task.texts[0] for run in runs])
        if "hold" in orders:
            self.began.set()
            while not self.go.wait(0.001):
                runs[0].progress()
        if "raise" in orders:
            raise KeyError("scripted")
        if "exhaust" in orders:
            torch.empty(2**50, dtype=torch.uint8)
        if "wreck" in orders:
            raise torch.AcceleratorError("device-side assert")
        for run in runs:
            run.finish(DONE)


class Engine(OneShotEngine):
    job_type, keys_type = "embedding", EmbeddingConfig

    def _fetch(self, device):
        return None

    def _load(self, folder, device):
        self.model = Obedient()
        return self.model

    def ask(self, order, **fields):
        return Watched(self, EmbedTask, (order,), **fields)

    def hold(self):
        held = self.ask("hold")
        assert self.model.began.wait(60)
        return held


@pytest.fixture
def engine():
    made = Engine()
    made.load_model()
    yield made
    made.unload_model()


@pytest.mark.parametrize(
    ("order", "cause"), [("raise", "KeyError: 'scripted'"), ("exhaust", "out of memory")]
)
def test_a_fault_in_a_batch_fails_only_the_task_that_caused_it(engine, order, cause):
    engine.hold()
    before, culprit, after = (engine.ask(each) for each in ("a", order, "b"))
    engine.model.go.set()
    assert (before.end(), after.end()) == (DONE, DONE)
    assert culprit.end().code == "engine_error"
    assert cause in culprit.end().message
    assert engine.model.steps[1] == ["a", order, "b"]
    assert engine.ask("later").end() == DONE


def test_live_requests_go_before_batch_lines(engine):
    engine.hold()
    tasks = [engine.ask(f"line {n}", lane="batch") for n in range(3)] + [engine.ask("live")]
    engine.model.go.set()
    assert all(each.end() == DONE for each in tasks)
    assert engine.model.steps[1:] == [["live", "line 0", "line 1"], ["line 2"]]


def test_a_cancel_stops_a_task_that_runs_and_one_that_waits(engine):
    held, waiting, kept = engine.hold(), engine.ask("waiting"), engine.ask("kept")
    engine.cancel(waiting.task.id)
    engine.cancel(held.task.id)
    assert kept.end() == DONE
    assert engine.model.steps == [["hold"], ["kept"]]
    assert waiting.arrivals.qsize() == 1


def test_a_long_task_shows_progress(engine, monkeypatch):
    monkeypatch.setattr(model, "_PROGRESS_SECONDS", 0)
    held = engine.hold()
    bodies = [held.arrivals.get(timeout=60)[0].body for _ in range(3)]
    assert bodies == [Accepted(), Output(()), Output(())]


def test_unloading_ends_every_task_and_the_engine_loads_again(engine):
    held, waiting = engine.hold(), engine.ask("waiting")
    engine.unload_model()
    assert {held.end().code, waiting.end().code, engine.ask("late").end().code} == {"unavailable"}
    assert not engine.loaded
    with pytest.raises(TaskError, match="load_model"):
        engine.inference({"texts": ["a"]})
    engine.load_model()
    assert engine.inference({"texts": ["a"]})["embeddings"] == [[0.0]]


def test_a_fault_of_the_card_ends_the_engine(engine):
    assert engine.ask("wreck").end().code == "engine_crashed"
    with pytest.raises(Breakdown):
        engine.wait()


def test_a_task_of_another_type_is_refused(engine):
    assert "only embedding" in Watched(engine, RerankTask, "q", ("d",)).end().message
