"""One revision of a model, and where its files lie in the cache."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpupool.errors import ModelError
from gpupool.hub.selection import Listing, Wanted
from gpupool.hub.transfer import Span, Target

_SHA256 = re.compile(r"[0-9a-f]{64}")


class Snapshot(NamedTuple):
    folder: Path  # in the cache, as MODEL/snapshots/NAME
    listing: Listing
    digests: Mapping[str, str]  # SHA-256 by file. A hub knows those of large files only
    revision: str | None
    complete: bool = True  # False: the listing is only of what happens to be in the folder

    @property
    def layers_folder(self) -> Path:
        return self.folder.parents[1] / "layers" / self.folder.name

    def target(self, file: str) -> Target:
        if re.search(r"[\\:\0]|(^|/)(\.{0,2})(/|$)", file):
            raise ValueError(f"it lists the file {file!r}, which is outside the model's folder")
        return Target(self.folder / file, (Span(file, 0, self.listing[file]),))


def holds(snapshot: Snapshot, wanted: Wanted) -> bool:
    try:
        files = wanted.files(snapshot.listing, snapshot.folder.joinpath)
    except FileNotFoundError:
        return False
    except ModelError:
        if snapshot.complete:
            raise
        return False
    return all(snapshot.target(file).is_whole for file in files)


def link_blob(snapshot: Snapshot, file: str, written: Path | None = None) -> bool:
    """Keep a file as the hub's library does: named by its checksum, and linked from each snapshot."""
    target, digest = snapshot.target(file), snapshot.digests[file]
    if not _SHA256.fullmatch(digest):
        raise ValueError(f"the checksum of {file} is no SHA-256")
    blob = snapshot.folder.parents[1] / "blobs" / digest
    if target.is_whole or not (written or target._replace(path=blob).is_whole):
        return False
    for folder in (blob.parent, target.path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    target.path.unlink(missing_ok=True)
    try:
        target.path.symlink_to(os.path.relpath(blob, target.path.parent))
    except OSError:  # Windows lets few users make links
        return False
    if written:
        written.replace(blob)
    return True
