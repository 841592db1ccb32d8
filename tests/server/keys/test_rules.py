"""The rate's window and the names that a key may use."""

from hypothesis import given
from hypothesis import strategies as st

from gpupool.server.keys.rules import Rate, permits


@given(st.integers(1, 5), st.lists(st.integers(0, 40), max_size=60))
def test_a_request_is_refused_only_by_a_full_minute_and_told_the_exact_wait(limit, gaps):
    rate, now, admitted = Rate(), 0, []
    for gap in gaps:
        now += gap
        recent = [moment for moment in admitted if moment > now - 60]
        wait = rate.charge(limit, now)
        assert wait == (recent[0] + 60 - now if len(recent) == limit else None)
        if wait is None:
            admitted.append(now)


def test_an_alias_passes_only_if_some_model_behind_it_is_allowed():
    allowed = frozenset({"org/small"})
    assert permits(allowed, "ORG/Small", [])
    assert permits(allowed, "Chat", [("chat", "Org/Small"), ("smart", "Org/Large")])
    assert permits(allowed, "Chat", [("chat", "Org/Small"), ("CHAT", "Org/Large")])
    assert not permits(allowed, "Chat", [("quick", "Org/Small"), ("CHAT", "Org/Large")])
    assert not permits(allowed, "Chat", [])
