"""What an attempt learns of its engine's speed."""

from types import SimpleNamespace

import pytest

from gpupool.protocol.events import Accepted, Delta, Output
from gpupool.protocol.tasks import GenerateTask, Sampling, TextPrompt
from gpupool.server.dispatch import attempt
from gpupool.server.dispatch.machine import Machine
from tests.server.dispatch.puppets import presence


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_step_that_gives_several_tokens_counts_as_quicker(monkeypatch, tokens):
    monkeypatch.setattr(attempt, "time", SimpleNamespace(perf_counter=iter(range(10)).__next__))
    (offer,) = Machine(presence()).offers.values()
    stopwatch, task = attempt._Stopwatch(), GenerateTask("t", "m", (TextPrompt("hi"),), Sampling(), n=2)
    step = Output((Delta(0, (5,)),) * tokens + (Delta(1, (5,)),))
    for index, body in enumerate([Accepted(), *[step] * 9]):
        stopwatch.note(index, body, task, offer)
    assert stopwatch.read().decode == 1 / tokens
