"""Decodes a recording, told by its content, into mono samples at Whisper's rate."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from gpupool.protocol.events import TaskError

Samples = NDArray[np.float32]

RATE = 16_000  # samples a second
_BLOCK = 10 * RATE
# A playlist or a stream's description names other files and URLs. None may be opened.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}
_DAMAGED_SHARE = 0.01  # of the packets. Joined files and cut-off endings leave a few, which players skip
# Between two frames. A shorter gap is a clock's jitter, and a longer one its reset.
_MIN_GAP_SECONDS, _MAX_GAP_SECONDS = 0.2, 3600
_MAX_OMITTED_SECONDS = 12 * 3600  # so that a small file cannot stand for years of silence
_MIN_RATE = 1000  # a slower one is a damaged header, by which a small file would last for days


def read_sound(file: BinaryIO) -> Iterator[Samples]:
    """Blocks of about ten seconds, so that a recording of any length is never in memory whole."""
    with opened(file) as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
            raise _unreadable("it has no sound track in a known format")
        frames = _timed(_frames(container, stream), (container.start_time or 0) / av.time_base)
        filled = 0
        for (omitted, *_), run in itertools.groupby(frames, _run_of):
            for left in range(omitted - filled, 0, -_BLOCK):
                yield np.zeros(min(left, _BLOCK), np.float32)
            filled = omitted
            yield from _resample(frame for _, frame in run)


@contextmanager
def opened(file: BinaryIO) -> Iterator[av.container.InputContainer]:
    """Whatever is wrong with the file, then or later, is raised as a `TaskError`."""
    if not file.seek(0, io.SEEK_END):
        raise _unreadable("it is empty")
    file.seek(0)
    try:
        with av.open(file, "r", options=_NO_PROTOCOLS, metadata_errors="ignore") as container:
            yield container
    except av.FFmpegError as error:
        raise _unreadable(error.strerror or type(error).__name__) from error


def _timed(frames: Iterator[av.AudioFrame], clock: float) -> Iterator[tuple[int, av.AudioFrame]]:
    """Each frame, and the samples of silence that the file has left out before it, in all.

    A video's sound may begin late, and a call's recording stops while it is muted. Subtitles must count both.
    """
    omitted = 0.0
    for frame in frames:
        if frame.time is not None:
            if _MIN_GAP_SECONDS < (gap := frame.time - clock) <= _MAX_GAP_SECONDS:
                omitted = min(omitted + gap, _MAX_OMITTED_SECONDS)
            clock = frame.time
        clock += frame.samples / frame.rate
        yield round(omitted * RATE), frame


def _run_of(timed: tuple[int, av.AudioFrame]) -> tuple[int, str, str, int]:
    omitted, frame = timed
    return omitted, frame.format.name, frame.layout.name, frame.rate


def _frames(container: av.container.InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    packets = damaged = samples = 0
    for packet in container.demux(stream):
        packets += 1
        try:
            frames = packet.decode()
        except MemoryError:
            raise
        except av.FFmpegError:  # each codec has its own error for a damaged packet
            damaged += 1
            continue
        for frame in frames:
            if frame.rate < _MIN_RATE:
                raise _unreadable(f"it states a rate of {frame.rate} samples a second")
            samples += frame.samples
            yield frame
    if damaged > 2 + _DAMAGED_SHARE * packets:
        raise _unreadable(f"{damaged} of its {packets} packets are damaged")
    if not samples:
        raise _unreadable("it holds no sound")


def _resample(frames: Iterator[av.AudioFrame]) -> Iterator[Samples]:
    """The frames share one format."""
    resampler = av.AudioResampler("flt", rate=RATE, frame_size=_BLOCK)
    for frame in itertools.chain(frames, [None]):
        for block in resampler.resample(frame):
            yield _mono(block.to_ndarray().reshape(block.samples, -1))


def _mono(channels: NDArray[np.generic]) -> Samples:
    """From [samples, channels]. A channel that was wired backwards is turned round, lest it cancel."""
    sound = np.nan_to_num(channels.astype(np.float32, copy=False), posinf=0, neginf=0)
    if sound.shape[1] == 1:
        return sound[:, 0]
    agreement = np.einsum("sa,sb->ab", sound, sound)
    energy = agreement.diagonal()
    loudest = energy.argmax()
    signs = np.where(agreement[loudest] < -energy[loudest] / 2, -1, 1).astype(np.float32)
    mixed: Samples = np.einsum("sc,c->s", sound, signs / len(signs))
    return mixed


def _unreadable(cause: str) -> TaskError:
    message = f"The recording cannot be read: {cause}. Send a whole sound or video file, such as MP3 or WAV."
    return TaskError("invalid_request", message, "file")
