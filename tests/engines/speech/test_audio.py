"""Recordings as devices save them decode to what a person would hear."""

import io
import random

import av
import numpy as np
import pytest

from gpupool.engines.speech.audio import RATE
from gpupool.engines.speech.compress import compressed
from gpupool.protocol.events import TaskError
from tests.engines.speech.sounds import decode, record, silence

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)).astype(np.float32)


def assert_tone(sound, seconds=2, level=0.25):
    assert len(sound) / RATE == pytest.approx(seconds, abs=0.25)
    assert np.abs(np.fft.rfft(sound)).argmax() * RATE / len(sound) == pytest.approx(440, abs=3)
    assert sound.std() > level


def refusal(file):
    with pytest.raises(TaskError) as raised:
        decode(file)
    assert (raised.value.failure.code, raised.value.failure.param) == ("invalid_request", "file")
    return str(raised.value)


@pytest.mark.parametrize(
    "form",
    [
        ("ipod", "aac", 44_100, "stereo"),
        ("webm", "libopus", 48_000, "mono"),
        ("ogg", "libopus", 48_000, "stereo"),
        ("mp3", "libmp3lame", 22_050, "stereo"),
        ("flac", "flac", 96_000, "5.1(side)"),
        ("caf", "alac", 44_100, "mono"),
        ("aiff", "pcm_s24be", 48_000, "stereo"),
        ("wav", "pcm_u8", 11_025, "mono"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_f64le", 192_000, "7.1"),
        ("adts", "aac", 48_000, "7.1"),
    ],
    ids=str,
)
def test_any_format_rate_and_layout_is_told_by_its_content(form):
    assert_tone(decode(record(TONE, *form)))


@pytest.mark.parametrize("gains", [(0, 1), (1, -1)], ids=["one side", "wired backwards"])
def test_no_channel_is_lost_in_the_mix(gains):
    assert_tone(decode(record(TONE, layout="stereo", gains=gains)), level=0.15)


def test_files_that_were_joined_play_on_at_each_rate():
    parts = [record(TONE, "mp3", "libmp3lame", *form) for form in ((44_100, "stereo"), (22_050, "mono"))]
    sound = decode(b"".join(parts))
    assert_tone(sound[: 2 * RATE])
    assert_tone(sound[2 * RATE :])


def test_a_recording_that_was_cut_off_gives_what_it_has():
    file = record(TONE, "webm", "libopus", 48_000)
    assert_tone(decode(file[: len(file) // 2]), seconds=1)


def test_a_video_whose_sound_starts_late_keeps_its_clock():
    sound = decode(record(TONE, "matroska", "flac", delay=3))
    assert np.flatnonzero(sound)[0] / RATE == pytest.approx(3, abs=0.01)


def test_a_call_that_was_muted_keeps_its_clock():
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as out:
        stream = out.add_stream("libopus", rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(TONE[None], format="flt", layout="mono")
        frame.rate, frame.pts = RATE, 0
        for packet in stream.encode(frame) + stream.encode(None):
            if packet.pts >= RATE:
                packet.pts = packet.dts = packet.pts + 5 * RATE
            out.mux(packet)
    sound = decode(file.getvalue())
    assert_tone(sound[:RATE], seconds=1)
    assert not sound[int(1.1 * RATE) : 6 * RATE].any()
    assert_tone(sound[6 * RATE :], seconds=1)


def test_samples_that_are_not_numbers_are_silence():
    sound = TONE.copy()
    sound[100:103] = np.nan, np.inf, -np.inf
    assert_tone(decode(record(sound, codec="pcm_f32le")))


def test_what_holds_no_sound_is_refused():
    assert "empty" in refusal(b"")
    assert "cannot be read" in refusal(b"Dear diary," * 100)
    assert "no sound" in refusal(record(TONE)[:78])
    assert "no sound" in refusal(b"1\n00:00:01,000 --> 00:00:02,000\nSubtitles alone\n\n")
    assert "cannot be read" in refusal(record(TONE, "ipod", "aac")[:2000])


def test_a_rate_too_low_for_speech_is_a_damaged_header():
    file = bytearray(record(TONE))
    file[24:28] = (1).to_bytes(4, "little")
    assert "rate of 1 samples" in refusal(bytes(file))


def test_damage_anywhere_gives_sound_or_a_refusal():
    chance = random.Random(0)
    for form in (("ipod", "aac"), ("webm", "libopus"), ("mp3", "libmp3lame"), ("wav",), ("flac", "flac")):
        whole = record(TONE[:8000], *form)
        for _ in range(20):
            file, at = bytearray(whole), chance.choice([chance.randrange(64), chance.randrange(len(whole))])
            file[at : at + 4] = chance.randbytes(4)
            try:
                assert np.isfinite(decode(bytes(file))).all()
            except TaskError:
                refusal(bytes(file))


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(record(TONE, "mp3", "libmp3lame"))
    refusal(b"ffconcat version 1.0\nfile other.mp3\n")
    refusal(f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path}/other.mp3\n#EXT-X-ENDLIST\n".encode())


def test_compressing_keeps_the_sound_and_its_clock_and_spares_a_lean_file(tmp_path):
    (source := tmp_path / "a.wav").write_bytes(record(np.concatenate([silence(1), TONE]), rate=48_000))
    small = compressed(source, tmp_path / "a.ogg")
    assert small.stat().st_size < source.stat().st_size / 10
    sound = decode(small.read_bytes())
    assert np.flatnonzero(abs(sound) > 0.1)[0] / RATE == pytest.approx(1, abs=0.01)
    assert_tone(sound[RATE:])
    assert compressed(small, tmp_path / "b.ogg") == small
