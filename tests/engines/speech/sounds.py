"""Speech from espeak-ng, and recordings of it in any format."""

import io
import os
import shutil
import subprocess
from functools import cache

import av
import numpy as np
import pytest

from gpupool.engines.speech.audio import RATE, read_sound

WHISPER = "openai/whisper-tiny"
GREETING = "Good morning. The weather is beautiful today."
FAREWELL = "Thank you very much for listening to this story."


def decode(file):
    return np.concatenate(list(read_sound(io.BytesIO(file))))


@cache
def say(text, voice="en-us"):
    if not shutil.which("espeak-ng"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install espeak-ng")
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return decode(subprocess.run(command, capture_output=True, check=True).stdout)


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


def record(sound, container="wav", codec="pcm_s16le", rate=RATE, layout="mono", gains=None, delay=None):
    """A file. `gains` has each channel's level. With `delay` it follows a video's start."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as out:
        stream = out.add_stream(codec, rate=rate, layout=layout)
        if delay is not None:
            video = out.add_stream("mpeg4", rate=1, width=32, height=32)
            out.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
            out.mux(video.encode(None))
        channels = np.outer(sound, gains or [1] * stream.layout.nb_channels).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(channels.reshape(1, -1), format="flt", layout=layout)
        frame.rate, frame.pts = RATE, int((delay or 0) * RATE)
        out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
    return file.getvalue()
