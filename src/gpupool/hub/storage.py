"""The record of what gpupool itself downloaded into a cache that other programs may share."""

import json
from pathlib import Path
from typing import NamedTuple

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
    caches = {
        parent.parent for file in files for parent in file.parents if parent.name.startswith("models--")
    }
    others = (link for cache in caches for link in cache.glob("*/snapshots/**/*") if link not in files)
    blobs -= {link.resolve() for link in others}
    freed = sum(blob.stat().st_size for blob in blobs)
    for path in files | blobs:
        path.unlink(missing_ok=True)
    (folder / _LEDGER).unlink(missing_ok=True)
    return freed


def _downloads(folder: Path) -> set[Path]:
    ledger = folder / _LEDGER
    lines = ledger.read_bytes().splitlines() if ledger.exists() else []
    return {file for line in lines if (file := _path(line)) and file.is_file()}


def _path(line: bytes) -> Path | None:
    """None for a blank line, or one that a full disk or a crash cut short: its download never began."""
    try:
        return Path(json.loads(line))
    except ValueError:
        return None
