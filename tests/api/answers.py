"""A scripted answer with every kind of block, and a reader of streams whose events are named."""

from gpupool.protocol.events import CallDelta, Delta
from tests.api.scripted import output
from tests.api.wire import strict_json

PIXELS = b"\x89PNG, or so"
PIXELS_64 = "iVBORywgb3Igc28="
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

EVERYTHING = (
    output(Delta(0, (1,), reasoning="Two ")),
    output(Delta(0, (2, 3), "Look", reasoning="cities.")),
    output(Delta(0, (4,), "ing\u2028up", calls=(CallDelta(0, "first", "weather"),))),
    output(Delta(0, (5,), calls=(CallDelta(0, arguments='{"city": '),))),
    output(Delta(0, (6,), calls=(CallDelta(0, arguments='"Oslo"}'), CallDelta(1, "second", "weather", "{")))),
    output(
        Delta(0, (7,), calls=(CallDelta(1, arguments='"city": "Lima"}'),), finish="tool_calls", cached=2),
        last=True,
    ),
)
CUT_IN_A_CALL = (
    output(
        Delta(0, (1,), "Hm", calls=(CallDelta(0, "first", "weather", '{"ci'),), finish="length"), last=True
    ),
)


def saying(text):
    return (output(Delta(0, (1,), text, finish="stop"), last=True),)


def named_events(response):
    """Each event's data, whose type must also be its name."""
    assert response.status_code == 200, response.text
    lines = [line for line in response.text.splitlines() if line]
    found = [strict_json(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {event['type']}" for event in found]
    return found
