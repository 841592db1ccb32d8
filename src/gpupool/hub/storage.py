"""The record of what gpupool itself downloaded into a cache that other programs may share."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from gpupool.errors import ModelError
from gpupool.hub.selection import spell_bytes

_LEDGER = "downloads.jsonl"  # in the data folder: on each line, the path of a file in a snapshot


class Storage(NamedTuple):
    folder: Path
    max_bytes: int | None = None

    def claim(self, model: str, files: dict[Path, int]) -> None:
        """Record files, by their sizes, before they are downloaded. Raises `ModelError` past the cap."""
        if (
            self.max_bytes is not None
            and (used := used_bytes(self.folder)) + sum(files.values()) > self.max_bytes
        ):
            raise ModelError(
                f"{model} needs {spell_bytes(sum(files.values()))} of disk, and downloads already take "
                f"{spell_bytes(used)} of the {spell_bytes(self.max_bytes)} allowed. Raise storage.max_gb"
            )
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.folder / _LEDGER).open("a", encoding="ascii") as ledger:
            # The line break comes first, so that an entry never joins one that was cut short.
            ledger.write("".join(f"\n{json.dumps(str(file.absolute()))}" for file in files))


def used_bytes(folder: Path) -> int:
    return sum(blob.stat().st_size for blob in {file.resolve() for file in _downloads(folder)})


def purge(folder: Path) -> int:
    """Delete the downloads, but for any whose bytes another snapshot uses too. Returns the bytes freed."""
    files = _downloads(folder)
    blobs = {file.resolve() for file in files}
    models = {each for file in _claimed(folder) for each in file.parents if each.name.startswith("models--")}
    caches = {model.parent for model in models}
    others = (link for cache in caches for link in cache.glob("*/snapshots/**/*") if link not in files)
    blobs -= {link.resolve() for link in others}
    freed = sum(blob.stat().st_size for blob in blobs) + sum(map(sweep, models))
    for path in files | blobs:
        path.unlink(missing_ok=True)
    (folder / _LEDGER).unlink(missing_ok=True)
    return freed


def sweep(model: Path) -> int:
    """Delete what killed downloads left in a model's folder in the cache. Returns the bytes freed.

    The hub's library resumes none of these files, and holds a blob's lock for as long as it writes one.
    """
    freed = 0
    for partial in model.glob("blobs/*.????????.incomplete"):
        lock = model.parent / ".locks" / model.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):  # it is still being written, or is another user's
            size = partial.stat().st_size
            partial.unlink()
            freed += size
    return freed


def _downloads(folder: Path) -> set[Path]:
    return {file for file in _claimed(folder) if file.is_file()}


def _claimed(folder: Path) -> set[Path]:
    ledger = folder / _LEDGER
    lines = ledger.read_bytes().splitlines() if ledger.exists() else []
    return {file for line in lines if (file := _path(line))}


def _path(line: bytes) -> Path | None:
    """None for a blank line, or one that a full disk or a crash cut short: its download never began."""
    try:
        return Path(json.loads(line))
    except ValueError:
        return None
