"""Grammars and parsers live on the head, so a ring follows them as one machine does."""

import pytest

from gpupool.protocol.tasks import Tools
from tests.distributed.circle import Circle
from tests.engines.scripted import chat, resume, run
from tests.engines.text.replies import WEATHER, reply_of

FORCED = {"tools": Tools((WEATHER,), "required", "weather", parallel=False)}
ANSWER = {"schema": WEATHER.parameters[:-1] + ', "additionalProperties": false}'}


@pytest.mark.parametrize("fields", [FORCED, ANSWER], ids=["call", "schema"])
def test_a_ring_gives_and_resumes_one_machines_answer(whole, parts, fields):
    sampling = {"temperature": 1.0, "seed": 3}
    expected = run(whole, chat("Hi"), id="same", **sampling, **fields)
    cut = len(expected.tokens) * 2 // 3
    with Circle(*parts) as circle:
        fresh = run(circle.head, chat("Hi"), id="same", **sampling, **fields)
        rest = resume(circle.head, expected, cut, chat=True, id="same", **fields)
    assert "days" in str(reply_of(expected.deltas))
    assert fresh.deltas[:-1] == expected.deltas[:-1]
    assert (rest.deltas[:-1], rest.finish) == (expected.deltas[cut:-1], expected.finish)
