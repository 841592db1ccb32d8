"""The record of what gpupool itself downloaded into a cache that other programs may share."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock

from gpupool.errors import ModelError
from gpupool.host.sizes import gigabytes
from gpupool.hub.selection import spell_bytes

_LEDGER = "downloads.jsonl"  # in the data folder: on each line, the path of a file in a snapshot
_LOCK = "downloads.lock"


class Storage(NamedTuple):
    folder: Path
    max_bytes: int | None = None
    keep: Collection[str] | None = None  # the ids of the models in use. If given, others make way at the cap

    @classmethod
    def of(
        cls, folder: Path | None, max_gb: float | None, keep: Collection[str] | None = None
    ) -> Self | None:
        """None with no folder: an engine outside a worker keeps no record."""
        return cls(folder, gigabytes(max_gb), keep) if folder else None

    def claim(self, model: str, files: dict[Path, int], spare: Collection[Path] = ()) -> None:
        """Record files, by the bytes still to come, before they come. Raises `ModelError` past the cap.

        Room is made from unused models and revisions, the oldest first, and then from the `spare` files.
        """
        size = sum(files.values())
        going = [
            *self._unused({_version(file.absolute()) for file in files}),
            {file.absolute() for file in spare} & _claimed(self.folder),
        ]
        if self.excess(size) <= sum(map(_bytes_of, going)):
            while going and self.excess(size):
                _forget(self.folder, going.pop(0))
        if self.excess(size):
            raise ModelError(
                f"{model} needs {spell_bytes(size)} of disk, and downloads already take "
                f"{spell_bytes(used_bytes(self.folder))} of the {spell_bytes(self.max_bytes or 0)} allowed. "
                "Raise storage.max_gb"
            )
        self.record(files)

    def record(self, files: Iterable[Path]) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _editing(self.folder), (self.folder / _LEDGER).open("a", encoding="ascii") as ledger:
            ledger.write(_entries(files))

    def excess(self, size: int) -> int:
        """The bytes that a claim of this size must free, to stay within the cap."""
        return 0 if self.max_bytes is None else max(used_bytes(self.folder) + size - self.max_bytes, 0)

    def _unused(self, coming: Collection[tuple[Path, str]]) -> list[set[Path]]:
        """The files of each version that may go, the oldest first. `coming` ones outdate their others."""
        if self.keep is None:
            return []
        kept = {home for model in self.keep for home in _homes(model)} - {home.name for home, _ in coming}
        versions: dict[tuple[Path, str], set[Path]] = defaultdict(set)
        for file in _claimed(self.folder):
            if _home(file).name not in kept and _version(file) not in coming:
                versions[_version(file)].add(file)
        return sorted(versions.values(), key=_last_written)


def cache_folder(cache_dir: Path | None) -> Path:
    # The hub's library reads its variables when it is imported, which must be after `.env` is loaded.
    from huggingface_hub.constants import HF_HUB_CACHE

    return (cache_dir or Path(HF_HUB_CACHE)).expanduser()


def used_bytes(folder: Path) -> int:
    return _bytes_of(_claimed(folder))


def purge(folder: Path) -> int:
    """Delete the downloads, but for any whose bytes another snapshot uses too. Returns the bytes freed."""
    freed = _delete(_claimed(folder))
    for name in (_LEDGER, _LOCK):
        (folder / name).unlink(missing_ok=True)
    return freed


def served_home(model_id: str) -> str:
    """The cache's folder for a model that comes from the pool's server."""
    return f"models--gpupool--{hashlib.sha256(os.fsencode(model_id)).hexdigest()[:16]}"


def partial_of(file: Path) -> Path:
    """Where a file lies until it is whole."""
    return file.with_name(f".{file.name}.partial")


def size_of(file: Path) -> int:
    """0 for a file that is not there, as when a download has just moved it."""
    try:
        return file.stat().st_size
    except OSError:
        return 0


def lock_on(cache: Path, path: Path, timeout: float = -1) -> FileLock:
    name = hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:32]
    return FileLock(cache / ".locks" / "gpupool" / f"{name}.lock", timeout=timeout)


def _forget(folder: Path, files: set[Path]) -> None:
    _delete(files)
    if files:  # so that the same file is not ours if the owner downloads it later
        with _editing(folder):
            draft = folder / f"{_LEDGER}.new"
            draft.write_text(_entries(_claimed(folder) - files), encoding="ascii")
            draft.replace(folder / _LEDGER)


def _editing(folder: Path) -> FileLock:
    return FileLock(folder / _LOCK)


def _bytes_of(files: Iterable[Path]) -> int:
    return sum(map(size_of, {path.resolve() for file in files for path in (file, partial_of(file))}))


def _last_written(files: Iterable[Path]) -> float:
    return max((file.stat().st_mtime for file in files if file.exists()), default=0)


def _homes(model_id: str) -> tuple[str, str]:
    return f"models--{model_id.replace('/', '--')}", served_home(model_id)


def _delete(claimed: set[Path]) -> int:
    files = {file for file in claimed if file.is_file()}
    blobs = {file.resolve() for file in files}
    models = set(map(_home, claimed))
    caches = {model.parent for model in models}
    others = (link for cache in caches for link in cache.glob("*/snapshots/**/*") if link not in files)
    blobs -= {link.resolve() for link in others}
    freed = sum(map(size_of, blobs)) + sum(map(sweep, models))
    for path in files | blobs:
        path.unlink(missing_ok=True)
    for file in claimed:
        if (partial := partial_of(file)).exists():
            with suppress(OSError), lock_on(_home(file).parent, file, timeout=0):  # it is still being written
                freed += size_of(partial)
                partial.unlink()
    return freed


def _home(file: Path) -> Path:
    """The folder of a file's model in the cache."""
    return next((each for each in file.parents if each.name.startswith("models--")), file.parent)


def _version(file: Path) -> tuple[Path, str]:
    """Its model's folder, and the revision: a file lies in snapshots/REVISION or layers/REVISION."""
    return _home(file), "".join(file.relative_to(_home(file)).parts[1:2])


def _entries(files: Iterable[Path]) -> str:
    # The line break comes first, so that an entry never joins one that was cut short.
    return "".join(f"\n{json.dumps(str(file.absolute()))}" for file in files)


def sweep(model: Path) -> int:
    """Delete what the library's killed downloads left in a model's folder. Returns the bytes freed.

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
