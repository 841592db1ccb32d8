"""Writes a transcript as plain text or as subtitles."""

import html
from collections.abc import Callable, Iterator, Sequence

from gpupool.protocol.media import Segment
from gpupool.protocol.speech import whole_text


def _text(segments: Sequence[Segment]) -> str:
    return f"{whole_text(segments)}\n" if segments else ""


def _srt(segments: Sequence[Segment]) -> str:
    # SubRip has no escapes, and a line with an arrow would be read as another cue's times.
    cues = _cues(segments, ",", lambda line: line.replace("-->", "\u2192"))
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def _vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(_cues(segments, ".", lambda line: html.escape(line, quote=False)))


def _cues(segments: Sequence[Segment], point: str, escape: Callable[[str], str]) -> Iterator[str]:
    for segment in segments:
        line = escape(" ".join(segment.text.split()))
        yield f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}\n{line}\n\n"


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"


WRITERS: dict[str, Callable[[Sequence[Segment]], str]] = {"text": _text, "srt": _srt, "vtt": _vtt}
