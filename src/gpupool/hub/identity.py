"""A name for a model's weights that depends only on their bytes."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from gpupool.hub.selection import Wanted, list_folder

_SHA256 = re.compile(r"[0-9a-f]{64}")


def weights_id(folder: Path) -> str:
    """The same on every machine that has the same weight files, whether downloaded or copied."""
    files = Wanted(str(folder), allow_pickle=True).weights(list_folder(folder), folder.joinpath)
    return hashlib.sha256("".join(_sha256(folder / file) for file in files).encode()).hexdigest()[:32]


def _sha256(file: Path) -> str:
    # The hub's cache links a large file to a blob that is named by its SHA-256.
    target = file.readlink() if file.is_symlink() else file
    if target.parent.name == "blobs" and _SHA256.fullmatch(target.name):
        return target.name

    # Reading gigabytes takes a while, so the result is kept for as long as the file is unchanged.
    stat = file.stat()
    version = os.fsencode(f"{file.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
    note = user_cache_path("gpupool", appauthor=False) / "digests" / hashlib.sha256(version).hexdigest()
    with suppress(OSError):
        if _SHA256.fullmatch(digest := note.read_text(encoding="latin-1")):
            return digest
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest, encoding="latin-1")
    return digest
