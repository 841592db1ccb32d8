"""Cutting a recording into pieces, and placing what Whisper wrote for one."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.engines.speech.audio import RATE
from gpupool.engines.speech.pieces import WINDOW, Piece, cut
from gpupool.engines.speech.timing import phrases_of
from gpupool.engines.speech.voice import Span

FIRST_TIME = 100


def loud(sound, longest):
    edges = np.flatnonzero(np.diff(sound != 0, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [Span(at, min(at + longest, end)) for start, end in edges for at in range(start, end, longest)]


@pytest.mark.parametrize("seed", range(6))
def test_every_spoken_sample_is_in_one_piece_at_its_own_time(seed):
    chance = random.Random(seed)
    sound, at = np.zeros(1300 * RATE, np.float32), 0
    while at < len(sound):
        length, pause = (int(RATE * chance.choice([0.3, 2, 7, 29.5, 70]) * chance.random()) for _ in "ab")
        sound[at : at + length] = 1 + at
        at += length + pause
    heard, clock = np.zeros_like(sound), 0
    for piece in cut(np.array_split(sound, 131), loud):
        assert clock <= piece.start < piece.end <= piece.start + WINDOW
        heard[piece.start : piece.end], clock = piece.sound, piece.end
    assert np.array_equal(heard, sound)


def test_an_endless_recording_gives_its_first_piece():
    assert next(cut(iter(lambda: memoryview(np.ones(RATE, np.float32)), None), loud)).start == 0


def piece(*seconds):
    speech = tuple(Span(int(start * RATE), int(end * RATE)) for start, end in seconds)
    return Piece(np.zeros(speech[-1].end - speech[0].start, np.float32), speech)


def place(script, *seconds):
    """In `script`, a float is a time and an int is a word."""
    tokens = [FIRST_TIME + round(50 * each) if isinstance(each, float) else each for each in script]
    phrases, rest = phrases_of(tokens, FIRST_TIME, piece(*seconds))
    return [(start / RATE, end / RATE, words) for start, end, words in phrases], rest and rest.start / RATE


def test_times_are_absolute_and_leave_out_the_pauses():
    assert place([0.0, 1, 2, 3.5, 3.5, 3, 30.0], (60, 64), (70, 73)) == (
        [(60, 63.5, [1, 2]), (70, 73, [3])],
        None,
    )


def test_words_made_up_in_a_pause_or_past_the_end_are_dropped():
    script = [0.0, 1, 2.0, 5.0, 2, 7.0, 10.0, 3, 12.0, 20.0, 4, 22.0]
    assert place(script, (0, 2), (10, 12)) == ([(0, 2, [1]), (10, 12, [3])], None)


@pytest.mark.parametrize("ending", [[], [10.0], [10.0, 2]], ids=["finished", "opened", "cut off"])
def test_speech_that_whisper_did_not_reach_is_read_again(ending):
    assert place([0.0, 1, 5.0, *ending], (60, 65), (70, 80)) == ([(60, 65, [1])], 70)


def test_words_with_no_closing_time_are_kept():
    assert place([0.0, 1, 2], (60, 65)) == ([(60, 65, [1, 2])], None)


@given(st.lists(st.integers(0, 5) | st.integers(FIRST_TIME, FIRST_TIME + 1500), max_size=12))
def test_whatever_is_written_stays_in_order_and_the_rest_shrinks(tokens):
    whole = piece((60, 64), (70, 71), (75, 88))
    phrases, rest = phrases_of(tokens, FIRST_TIME, whole)
    times = [whole.start, *(time for phrase in phrases for time in phrase[:2]), whole.end]
    assert times == sorted(times)
    assert rest is None or len(rest.sound) == rest.end - rest.start <= len(whole.sound) - RATE
