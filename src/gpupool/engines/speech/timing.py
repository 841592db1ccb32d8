"""Turns the times that Whisper wrote for a piece into times in the recording. No model, no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from gpupool.engines.speech.audio import RATE
from gpupool.engines.speech.pieces import Piece

_TICK = RATE // 50  # samples in a step of Whisper's clock
_SLACK = RATE  # by which that clock may be wrong
_UNTOLD = 3 * RATE  # of speech after the last phrase: Whisper was wrong to think that it had finished


class Phrase(NamedTuple):
    start: int  # samples from the recording's start
    end: int
    words: list[int]


def phrases_of(tokens: Sequence[int], first_time: int, piece: Piece) -> tuple[list[Phrase], Piece | None]:
    """The phrases in order, and what is left of the piece where Whisper stopped short of its end."""
    phrases: list[Phrase] = []
    words: list[int] = []
    clock, finished = piece.start, False
    for token in tokens:
        finished = token >= first_time and bool(words)  # a second time would open another phrase
        if token < first_time:
            words.append(token)
            continue
        start, clock = clock, piece.start + (token - first_time) * _TICK
        if words:
            phrases.append(Phrase(start, clock, words))
            words = []

    told = phrases[-1].end if phrases else piece.start
    left = sum(span.end - span.start for span in piece.spoken(told, piece.end))
    rest = None
    if told - piece.start >= _SLACK and left > (_UNTOLD if finished else _SLACK):
        rest = piece.after(told)
    elif words:
        phrases.append(Phrase(clock, max(clock, piece.end), words))
    return _fit(phrases, piece), rest


def _fit(phrases: Sequence[Phrase], piece: Piece) -> list[Phrase]:
    """Whisper counts a pause into the phrase beside it, and may make up words in one."""
    fitted = []
    clock = piece.start
    for phrase in phrases:
        if not piece.spoken(phrase.start - _SLACK, phrase.end + _SLACK):
            continue
        parts = piece.spoken(phrase.start, phrase.end)
        # The edge of a neighbour's speech is no part of this phrase.
        own = [part for part in parts if part in piece.speech or part.end - part.start > _SLACK] or parts
        start, end = (own[0].start, own[-1].end) if own else phrase[:2]
        start = min(max(start, clock), piece.end)
        clock = min(max(end, start), piece.end)
        fitted.append(Phrase(start, clock, phrase.words))
    return fitted
