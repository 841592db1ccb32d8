"""Resuming on the native engine: whichever event was the last to arrive, the client gets the same answer."""

import pytest
from msgspec.structs import replace

from gpupool.protocol.events import Accepted, Delta, Output
from gpupool.server.dispatch.delivered import Delivered
from tests.engines.scripted import CONTEXT, Sink, chat, make_task
from tests.engines.tiny import EOS, byte_ids, ids

LONG = (5,) * (CONTEXT - 3)  # its choices fill the window while the others go on


def events(engine, task):
    engine.submit(task, sink := Sink())
    sink.answer(task)
    return [event.body for event in sink.events(task)]


def by_choice(outputs):
    deltas = [replace(delta, cached=0) for output in outputs if output for delta in output.deltas]
    return sorted(deltas, key=lambda delta: delta.choice)


@pytest.mark.parametrize("prompts", [[chat("Hello")], ["Hello", LONG]], ids=["chat", "two prompts"])
@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("cap", [0, 7, 20])
@pytest.mark.parametrize("ending", [ids("D>b"), (EOS,)], ids=["stop string", "stop token"])
def test_no_token_echo_or_finish_is_lost_or_repeated(engine, runner, prompts, echo, cap, ending):
    runner.script = (*ids("▁world"), *byte_ids("🫠".encode()), *ids("a<", "EN"), *ending)
    task = make_task(*prompts, n=2, echo=echo, logprobs=1, stop=("<END>",), max_tokens=cap)
    accepted, *whole = events(engine, task)
    # One delta at a time, as if each choice had stepped by itself.
    steps = [replace(output, deltas=(delta,), last=False) for output in whole for delta in output.deltas]
    for cut in range(1, len(steps)):
        delivered = Delivered(task, accepted, CONTEXT)
        given = [delivered.take(output, own_cache=False) for output in steps[:cut]]
        _, *rest = events(engine, delivered.resumed())
        assert not any(delivered.cut_short(output, CONTEXT) for output in rest)
        given += [delivered.take(output, own_cache=False) for output in rest]
        assert by_choice(given) == by_choice(whole)
        assert [output.last for output in given if output].count(True) == 1


def test_a_smaller_context_shows_when_a_draft_brings_the_last_tokens_together():
    task = make_task((5, 5), max_tokens=50)
    delivered = Delivered(task, Accepted(((5, 5),), task.sampling), CONTEXT)
    drafted = Output((Delta(0, (6,)), Delta(0, (7,)), Delta(0, (8,), finish="length")), last=True)
    assert delivered.cut_short(drafted, context=5)
