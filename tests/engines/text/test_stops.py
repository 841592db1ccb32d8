"""Stop strings end a text at the same place however it is cut into tokens."""

from hypothesis import given
from hypothesis import strategies as st

from gpupool.engines.text.stops import StopStrings

pieces = st.lists(st.text("ab中", max_size=4))
stop_lists = st.lists(st.text("ab中", min_size=1, max_size=4), max_size=3)


def until_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@given(pieces, stop_lists)
def test_the_text_ends_before_the_first_stop_to_be_completed(pieces, stops):
    matcher = StopStrings(stops)
    shown = "".join(map(matcher.push, pieces)) + matcher.flush()
    assert (shown, matcher.matched) == until_first_stop("".join(pieces), stops)


@given(pieces, stop_lists)
def test_only_the_start_of_a_stop_is_held_back(pieces, stops):
    matcher = StopStrings(stops)
    for piece in pieces:
        matcher.push(piece)
    held = matcher.flush()
    assert not held or any(stop.startswith(held) for stop in stops)


def test_an_empty_stop_string_stops_nothing():
    assert StopStrings([""]).push("text") == "text"
