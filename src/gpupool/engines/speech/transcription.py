"""One recording on its way through Whisper, a batch of pieces at a time."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch

from gpupool.engines.speech.audio import RATE, Samples, read_sound
from gpupool.engines.speech.decoding import Decoder, Draft, compression_ratio
from gpupool.engines.speech.network import Cache, Whisper
from gpupool.engines.speech.pieces import Piece, cut
from gpupool.engines.speech.timing import phrases_of
from gpupool.engines.speech.vocabulary import Vocabulary, language_name
from gpupool.engines.speech.voice import VoiceDetector
from gpupool.protocol.media import Segment, SpeechTask, Transcript

# The tests of a draft that Whisper's authors give, and the temperatures at which a failed one is tried again.
_MAX_COMPRESSION = 2.4
_MIN_LOGPROB = -1.0
_MAX_NO_SPEECH = 0.6
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


@dataclass(frozen=True)
class Listener:
    """The loaded parts, which serve one recording after another."""

    network: Whisper
    vocabulary: Vocabulary
    detector: VoiceDetector
    batch: int  # pieces


@dataclass(eq=False)
class _Window:
    piece: Piece
    encoded: torch.Tensor
    drafts: list[Draft] = field(default_factory=list)


class Transcription:
    def __init__(self, listener: Listener, task: SpeechTask, progress: Callable[[], None]) -> None:
        """`progress` is called between short steps, and may raise to stop the work."""
        self._listener, self._task, self._progress = listener, task, progress
        self._vocabulary = listener.vocabulary
        self._decoder = Decoder(listener.network, listener.vocabulary)
        self._language = listener.vocabulary.language(task.language)
        self._temperatures = (task.temperature,) if task.temperature else (0.0, *_TEMPERATURES)
        self._samples = 0
        self._segments: list[Segment] = []
        self._pieces = cut(self._sound(), listener.detector.spans)
        self._left: list[_Window] = []  # what one batch leaves to do joins the next

    def advance(self) -> Transcript | None:
        """Read one batch. After the last, it gives the transcript."""
        room = self._listener.batch - len(self._left)
        if windows := self._left + [self._window(piece) for piece in islice(self._pieces, room)]:
            self._write(windows)
            self._left = [left for window in windows if (left := self._settle(window))]
        if self._left or len(windows) == self._listener.batch:
            return None
        segments = tuple(sorted(self._segments, key=lambda segment: segment.start))
        language = self._language if segments else None
        return Transcript(language, self._samples / RATE, segments, language and language_name(language))

    def _sound(self) -> Iterator[Samples]:
        for block in read_sound(io.BytesIO(self._task.audio)):
            self._progress()
            self._samples += len(block)
            yield block

    def _window(self, piece: Piece) -> _Window:
        return _Window(piece, self._listener.network.encode(piece.sound, self._progress))

    def _write(self, windows: Sequence[_Window]) -> None:
        cache = Cache(self._listener.network, len(windows))
        for row, window in enumerate(windows):
            self._progress()
            self._listener.network.attach(window.encoded, cache, row)
            tries = len(window.drafts)
            window.drafts.append(Draft(window.piece.start + tries, self._temperatures[tries]))
        if self._language is None:
            self._language = self._decoder.language(cache, [len(window.piece.sound) for window in windows])
        opening = self._vocabulary.opening(self._language, self._task.translate, self._task.prompt)
        self._decoder.write([window.drafts[-1] for window in windows], opening, cache, self._progress)

    def _settle(self, window: _Window) -> _Window | None:
        """Keeps its best draft. Gives the window to read next, if this one is not done with."""
        draft = window.drafts[-1]
        unsure = draft.mean_logprob < _MIN_LOGPROB
        if unsure and draft.no_speech > _MAX_NO_SPEECH:
            return None
        if unsure or self._repeats(draft):
            if len(window.drafts) < len(self._temperatures):
                return window
            draft = max(window.drafts, key=lambda each: (not self._repeats(each), each.mean_logprob))
        phrases, rest = phrases_of(draft.tokens, self._vocabulary.first_time, window.piece)
        ratio = compression_ratio(self._vocabulary.text(draft.tokens))
        scores = draft.temperature, draft.mean_logprob, ratio, draft.no_speech
        for start, end, words in phrases:
            if (text := self._vocabulary.text(words)).strip():
                times = round(start / RATE, 3), round(end / RATE, 3)
                self._segments.append(Segment(*times, text, tuple(words), *scores))
        return self._window(rest) if rest else None

    def _repeats(self, draft: Draft) -> bool:
        return compression_ratio(self._vocabulary.text(draft.tokens)) > _MAX_COMPRESSION
