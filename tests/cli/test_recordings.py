"""Which files `gpupool transcribe` takes, and where their transcripts go."""

import os

import pytest

from gpupool.cli.recordings import find_recordings
from gpupool.errors import GpupoolError


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_folder_is_mirrored_and_no_two_share_a_transcript(tmp_path):
    make(tmp_path, "a.mp3", "A.wav", "2024.01.02.M4A", "sub/a.mp3", "._a.mp3", "notes.txt", "blob")
    found = find_recordings([tmp_path, tmp_path / "blob", tmp_path / "a.mp3"], tmp_path / "out", ".srt")
    names = [each.transcript.relative_to(tmp_path / "out").as_posix() for each in found]
    assert sorted(names) == ["2024.01.02.srt", "A.wav.srt", "a.mp3.srt", "blob.srt", "sub/a.srt"]


def test_a_clash_and_a_missing_path_are_named(tmp_path):
    make(tmp_path, "x/a.mp3", "y/a.mp3")
    with pytest.raises(GpupoolError, match="would both be written"):
        find_recordings([tmp_path / "x", tmp_path / "y"], tmp_path, ".srt")
    with pytest.raises(GpupoolError, match="no file or folder"):
        find_recordings([tmp_path / "z"], tmp_path, ".srt")


def test_a_recording_that_changed_is_no_longer_done(tmp_path):
    make(tmp_path, "a.mp3", "a.srt")
    [recording] = find_recordings([tmp_path], tmp_path, ".srt")
    assert recording.done
    os.utime(recording.transcript, (0, 0))
    assert not recording.done
