"""Makes a recording small for an upload. It needs no torch."""

from pathlib import Path

import av

from gpupool.engines.speech.audio import RATE, opened, read_sound

_BIT_RATE = 32_000  # of Opus, at which speech keeps all that Whisper hears
_LEAN_BIT_RATE = 80_000  # a file this lean would lose more than it saves


def compressed(source: Path, target: Path) -> Path:
    """`target`, once it holds the sound alone as Opus, or `source` if that is small already."""
    with source.open("rb") as file:
        with opened(file) as container:
            seconds = (container.duration or 0) / av.time_base
        if 8 * source.stat().st_size <= _LEAN_BIT_RATE * seconds:
            return source
        with target.open("wb") as written, av.open(written, "w", format="ogg") as out:
            stream = out.add_stream("libopus", rate=RATE, layout="mono")
            stream.bit_rate = _BIT_RATE
            for block in read_sound(file):
                frame = av.AudioFrame.from_ndarray(block[None].clip(-1, 1), format="flt", layout="mono")
                frame.rate = RATE
                out.mux(stream.encode(frame))
            out.mux(stream.encode(None))
    return target
