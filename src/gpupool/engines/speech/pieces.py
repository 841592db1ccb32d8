"""Cuts a recording into pieces that each fit Whisper's window, and that begin and end with speech."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpupool.engines.speech.audio import RATE, Samples
from gpupool.engines.speech.voice import Span

WINDOW = 30 * RATE
_STRETCH = 20 * WINDOW  # searched for speech at a time


@dataclass(frozen=True, eq=False)
class Piece:
    """Its pauses are kept as they were, so a time within it is off by `start` alone."""

    sound: Samples
    speech: tuple[Span, ...]  # counted from the recording's start

    @property
    def start(self) -> int:
        return self.speech[0].start

    @property
    def end(self) -> int:
        return self.speech[-1].end

    def spoken(self, start: int, end: int) -> list[Span]:
        """The parts of its speech between two of the recording's samples."""
        parts = (Span(max(span.start, start), min(span.end, end)) for span in self.speech)
        return [part for part in parts if part.start < part.end]

    def after(self, sample: int) -> "Piece | None":
        speech = self.spoken(sample, self.end)
        return Piece(self.sound[speech[0].start - self.start :], tuple(speech)) if speech else None


def cut(blocks: Iterable[Samples], find_speech: Callable[[Samples, int], Sequence[Span]]) -> Iterator[Piece]:
    """It reads only a stretch ahead of the piece that it gives."""
    held: list[Samples] = []
    offset = size = 0  # of what is held

    def pieces(sound: Samples) -> Iterator[Piece]:
        for group in _group(find_speech(sound, WINDOW)):
            speech = tuple(Span(offset + span.start, offset + span.end) for span in group)
            yield Piece(sound[group[0].start : group[-1].end].copy(), speech)

    for block in blocks:
        held.append(block)
        size += len(block)
        if size < _STRETCH:
            continue
        sound = np.concatenate(held)
        done = size - WINDOW  # a piece that starts later may grow, so it is searched again with what follows
        for piece in pieces(sound):
            if piece.start - offset < size - WINDOW - RATE:
                done = max(done, piece.end - offset)
                yield piece
            else:
                done = piece.start - offset
                break
        held, offset, size = [sound[done:]], offset + done, size - done
    if size:
        yield from pieces(np.concatenate(held))


def _group(spans: Iterable[Span]) -> list[list[Span]]:
    groups: list[list[Span]] = []
    for span in spans:
        if groups and span.end - groups[-1][0].start <= WINDOW:
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups
