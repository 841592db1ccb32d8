"""Guesses from a sequence's own n-grams."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from gpupool.runtime.speculation.lookup import Lookup


def guesses(lookup, count):
    return [lookup.guess(ahead)[0] for ahead in range(count)]


def test_the_longest_match_wins_and_then_the_latest():
    assert guesses(Lookup([1, 2, 3, 4, 9, 2, 5, 6, 1, 2]), 3) == [3, 4, 9]
    assert guesses(Lookup([2, 3, 4, 2, 5, 6, 1, 2]), 2) == [5, 6]


def test_a_loop_is_guessed_past_the_end_of_the_text():
    assert guesses(Lookup([0xD800, 200_000, 0xD800, 200_000]), 5) == [0xD800, 200_000] * 2 + [0xD800]


def test_a_new_token_gives_no_guess():
    assert Lookup([1, 2, 3]).guess(0)[1] == 0


def test_the_odds_follow_guesses_that_were_never_drafted():
    text = list(range(100))
    copying, inventing = Lookup([*text, *text[:6]]), Lookup([0, 1, 0])
    before = copying.guess(0)[1], inventing.guess(0)[1]
    copying.follow(text + text[:50])
    inventing.follow([token for fresh in range(1, 30) for token in (0, fresh)] + [0])
    assert copying.guess(0)[1] > before[0]
    assert inventing.guess(0)[1] < before[1] / 3


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=80), min_size=1, max_size=6))
def test_a_guess_has_followed_the_last_token_before_and_exists_whenever_one_has(pieces):
    tokens, lookup = list(pieces[0]), Lookup(pieces[0])
    for piece in pieces[1:]:
        tokens += piece
        lookup.follow(tokens)
        followers = {after for before, after in pairwise(tokens) if before == tokens[-1]}
        token, chance = lookup.guess(0)
        assert token in followers if followers else chance == 0
        assert 0 <= chance < 1
