"""A folder of page files under one cap, which several processes may use at once.

A file is a page's bytes, then the CRC-32 of its name and those bytes. So a torn or misplaced one is a miss,
and nothing needs to be synced.
"""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from gpupool.runtime.tiers.transfer import Words

_SUFFIX = ".page"
_BLOCK = 4096  # a file takes a whole number of these
_LOCK_SECONDS = 5.0


class PageFolder:
    """Any thread may ask and read. One opens and writes, which can raise `OSError`, or `filelock.Timeout`."""

    def __init__(self, path: Path, max_bytes: int, page_bytes: int) -> None:
        self.path = path
        self.used_bytes = 0  # by all who share it, when this process last wrote
        self._max_bytes = max_bytes
        self._page_bytes = page_bytes
        self._lock = FileLock(path / "lock", timeout=_LOCK_SECONDS, mode=0o600)
        self._oldest: list[tuple[int, int, str]] = []  # time, bytes and path, the oldest last

    def holds(self, name: bytes) -> bool:
        try:
            return self._file(name).stat().st_size == self._page_bytes + 4
        except OSError:
            return False

    def read(self, name: bytes) -> Words | None:
        words = np.empty(self._page_bytes // 4, np.int32)
        try:
            with self._file(name).open("rb") as file:
                whole = file.readinto(words.data) == self._page_bytes
                return words if whole and file.read(5) == _check(name, words) else None
        except OSError:
            return None

    def open(self) -> None:
        """Count what is there, which a crash or the owner may have changed, and bring it within the cap."""
        self._make()
        self.path.chmod(0o700)
        with self._lock:
            (self.path / "incoming").unlink(missing_ok=True)
            self._survey()
            self._reserve(0)

    def write(self, name: bytes, words: Words) -> None:
        """The pages that were written longest ago make room."""
        file, size = self._file(name), _rounded(self._page_bytes + 4)
        if self.read(name) is not None:
            with suppress(FileNotFoundError):
                return _touch(file)
        self._make()
        with self._lock:
            self.used_bytes = self._tally()
            with suppress(FileNotFoundError):
                spoiled = _rounded(file.stat().st_size)
                file.unlink()
                self.used_bytes = max(self.used_bytes - spoiled, 0)
            if not self._reserve(size):
                return
            incoming = self.path / "incoming"
            try:
                with open(incoming, "wb", opener=_private) as stream:
                    stream.write(words.data)
                    stream.write(_check(name, words))
                _touch(incoming)
                incoming.replace(file)
            finally:
                incoming.unlink(missing_ok=True)

    def _reserve(self, size: int) -> bool:
        """The tally grows before the folder does, so a crash cannot take that past its cap."""
        surveyed = False
        while self.used_bytes + size > self._max_bytes and (self._oldest or not surveyed):
            if not self._oldest:
                self._survey()
                surveyed = True
                continue
            written, freed, path = self._oldest.pop()
            # Another process may have deleted it or written it again. On Windows, it may be reading it.
            with suppress(FileNotFoundError, PermissionError):
                if Path(path).stat().st_mtime_ns == written:
                    Path(path).unlink()
                    self.used_bytes = max(self.used_bytes - freed, 0)
        if fits := self.used_bytes + size <= self._max_bytes:
            self.used_bytes += size
        with open(self.path / "tally", "r+b", opener=_private) as tally:
            tally.write(self.used_bytes.to_bytes(8, "little"))
        return fits

    def _tally(self) -> int:
        with open(self.path / "tally", "r+b", opener=_private) as tally:
            if len(count := tally.read(8)) == 8:
                return int.from_bytes(count, "little")
        self._survey()
        return self.used_bytes

    def _survey(self) -> None:
        with os.scandir(self.path) as entries:
            stats = [(entry.stat(), entry.path) for entry in entries if entry.name.endswith(_SUFFIX)]
        files = [(stat.st_mtime_ns, _rounded(stat.st_size), path) for stat, path in stats]
        self._oldest = sorted(files, reverse=True)
        self.used_bytes = sum(size for _, size, _ in files)

    def _make(self) -> None:
        """The owner may delete the folder at any time."""
        if not self.path.is_dir():
            for folder in (*reversed(self.path.parents), self.path):
                if not folder.is_dir():
                    folder.mkdir(mode=0o700, exist_ok=True)

    def _file(self, name: bytes) -> Path:
        return self.path / (name.hex() + _SUFFIX)


def _check(name: bytes, words: Words) -> bytes:
    return zlib.crc32(words.data, zlib.crc32(name)).to_bytes(4, "little")


def _rounded(size: int) -> int:
    return size + -size % _BLOCK


def _touch(file: Path) -> None:
    """The system's own stamps are too coarse to keep pages in order."""
    now = time.time_ns()
    os.utime(file, ns=(now, now))


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
