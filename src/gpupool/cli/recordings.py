"""Finds the recordings under some paths, and names a transcript for each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpupool.errors import GpupoolError

_SUFFIXES = {
    *(".3gp", ".aac", ".ac3", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".au", ".avi", ".caf"),
    *(".flac", ".flv", ".m2ts", ".m4a", ".m4b", ".m4v", ".mka", ".mkv", ".mov", ".mp2", ".mp3"),
    *(".mp4", ".mpeg", ".mpg", ".mpga", ".mts", ".oga", ".ogg", ".ogv", ".opus", ".spx", ".ts"),
    *(".w64", ".wav", ".weba", ".webm", ".wma", ".wmv", ".wv"),
}


class Recording(NamedTuple):
    source: Path
    transcript: Path

    @property
    def done(self) -> bool:
        """Whether its transcript is there, and no older than it."""
        return self.transcript.is_file() and self.transcript.stat().st_mtime >= self.source.stat().st_mtime


def find_recordings(paths: Sequence[Path], out: Path, suffix: str) -> list[Recording]:
    """`out` mirrors each folder. Two recordings that differ only in their suffix both keep it."""
    found: dict[Path, tuple[Path, Path]] = {}
    for path in paths:
        for source, name in _under(path):
            found.setdefault(source.resolve(), (source, name))
    stems = Counter(str(name.with_suffix("")).casefold() for _, name in found.values())
    recordings: dict[str, Recording] = {}
    for source, name in found.values():
        stem = name.with_suffix("")
        transcript = out / f"{stem if stems[str(stem).casefold()] == 1 else name}{suffix}"
        other = recordings.setdefault(str(transcript).casefold(), Recording(source, transcript))
        if other.source != source:
            raise GpupoolError(
                f"{other.source} and {source} would both be written to {transcript}: "
                "name the folder that holds both, or give each its own --out"
            )
    return list(recordings.values())


def _under(path: Path) -> Iterator[tuple[Path, Path]]:
    """Each recording, and its name within `path`. A file that is named outright may have any suffix."""
    if path.is_file():
        yield path, Path(path.name)
    elif not path.is_dir():
        raise GpupoolError(f"There is no file or folder {path}")
    else:
        for file in sorted(path.rglob("*")):
            name = file.relative_to(path)
            hidden = any(part.startswith(".") for part in name.parts)  # such as macOS's ._ files
            if file.suffix.lower() in _SUFFIXES and not hidden and file.is_file():
                yield file, name
