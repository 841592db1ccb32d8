"""The contents of files, and keeping them in a folder. A blob is whole and durable before a row names it."""

import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Protocol

from gpupool.protocol.events import TaskError
from gpupool.server.store.database import disk_full

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNFINISHED = ".part"


def deleted() -> TaskError:
    return TaskError("not_found", "The file has been deleted. Upload it again.")


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise deleted() from None
    except OSError as error:
        if error.errno in _FULL:
            raise disk_full() from error
        raise TaskError("unavailable", f"The server cannot use its files now: {error.strerror}.") from error


class Blobs(Protocol):
    """Its methods block, and raise `TaskError`. A name is always one that the server made."""

    def path(self, name: str) -> Path | None:
        """None where a blob is no file."""

    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """If the block fails, nothing is left."""

    def reading(self, name: str) -> AbstractContextManager[IO[bytes]]: ...

    def read(self, name: str, offset: int, size: int) -> bytes:
        """A `size` of -1 reads to the end."""

    def remove(self, name: str) -> None: ...

    def written_before(self, cutoff: float) -> list[str]:
        """The names of those that are whole."""

    def remove_drafts(self, cutoff: float) -> None:
        """Those that a killed server left. One that is newer may be another server's."""


class FolderBlobs:
    """Implements `Blobs`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, name: str) -> Path:
        return self._folder / name

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        with disk_errors():
            if not self._folder.is_dir():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                _sync_folder(self._folder.parent)
            descriptor, draft = tempfile.mkstemp(_UNFINISHED, dir=self._folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(descriptor)
                Path(draft).replace(self.path(name))
                _sync_folder(self._folder)
            finally:
                Path(draft).unlink(missing_ok=True)

    @contextmanager
    def reading(self, name: str) -> Iterator[IO[bytes]]:
        with disk_errors(), self.path(name).open("rb", buffering=2**20) as file:
            yield file

    def read(self, name: str, offset: int, size: int) -> bytes:
        with disk_errors(), self.path(name).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def remove(self, name: str) -> None:
        with disk_errors():
            self.path(name).unlink(missing_ok=True)

    def written_before(self, cutoff: float) -> list[str]:
        with disk_errors():
            return [each.name for each in self._older("file-*", cutoff)]

    def remove_drafts(self, cutoff: float) -> None:
        with disk_errors():
            for draft in self._older(f"*{_UNFINISHED}", cutoff):
                draft.unlink(missing_ok=True)

    def _older(self, pattern: str, cutoff: float) -> Iterator[Path]:
        for path in self._folder.glob(pattern):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < cutoff:
                    yield path


def _sync_folder(folder: Path) -> None:
    if sys.platform != "win32":  # which cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
