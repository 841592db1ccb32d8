"""A name for a model's weights that depends only on their bytes."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from gpupool.hub.layers import read_whole
from gpupool.hub.selection import Wanted, guess_kind, list_folder

_SHA256 = re.compile(r"[0-9a-f]{64}")


def weights_id(folder: Path) -> str:
    """The same on every machine that has the same weight files, or some of their layers."""
    if whole := read_whole(folder):
        return name_weights(whole.digests)
    listing = list_folder(folder)
    kind = "llm" if "config.json" in listing else guess_kind(listing, {})
    files = Wanted(str(folder), allow_pickle=True, kind=kind).weights(listing, folder.joinpath)
    return name_weights(file_digest(folder / file) for file in files)


def name_weights(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:32]


def span_digest(file: Path, start: int, end: int) -> str:
    """The SHA-256 of those of a file's bytes."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        stream.seek(start)
        while chunk := stream.read(max(min(end - stream.tell(), 2**20), 0)):
            digest.update(chunk)
    return digest.hexdigest()


def file_digest(file: Path) -> str:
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
    digest = span_digest(file, 0, stat.st_size)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest, encoding="latin-1")
    return digest
