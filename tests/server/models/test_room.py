"""How much of a worker's memory its other models leave."""

import pytest

from gpupool.protocol.assignments import Capacity, Card
from gpupool.server.models.room import Holding, Room


@pytest.mark.parametrize(("beyond_cap", "left"), [(0, 3), (1, 4), (50, 6)])
def test_an_engines_overhead_counts_against_the_card_and_not_against_the_cap(beyond_cap, left):
    card = Card(0, "cuda", 10, 1.0, 1.0, beyond_cap)
    capacity, room = Capacity(("llm",), (card,), overhead_bytes=3, cap_bytes=10), Room()
    assert room.free("w", capacity, "new") == {0: 10}
    room.take("kept", [Holding("w", 0, None, 4)])
    assert room.free("w", capacity, "new") == {0: left}
