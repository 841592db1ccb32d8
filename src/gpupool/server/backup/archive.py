"""A backup's file: a ZIP that suits any database.

`manifest.json` says what it holds. `tables/NAME` has each row as a length and a msgpack array, and `files/ID`
and `identity/NAME` are plain contents.
"""

import os
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec
from msgspec import Struct

from gpupool.errors import GpupoolError

IDENTITY = ("admin-key", "tls-key.pem", "tls-cert.pem")  # the server's, by their names in a data folder

_FORMAT = 1
_MANIFEST = "manifest.json"
_MARK = b"gpupool backup"  # the ZIP's comment
_LENGTH = struct.Struct(">I")
_UNREADABLE = (BadZipFile, zlib.error, EOFError, struct.error, msgspec.DecodeError, NotImplementedError)


class BackupError(GpupoolError):
    pass


class TableEntry(Struct, frozen=True):
    columns: list[str]
    rows: int


class _Versioned(Struct, frozen=True, kw_only=True):
    """Its shape is the same in every format."""

    format: int = _FORMAT


class Manifest(_Versioned, frozen=True):
    release: str  # of gpupool
    revision: str  # of the tables
    taken_at: datetime
    tables: dict[str, TableEntry]
    files: list[str]
    lost_files: list[str]  # that a row names, but whose contents were already gone
    identity: list[str]

    def saved_as(self, path: Path) -> Path:
        """One that lacks files must not take the place of one that has them."""
        return path.with_name(f"{path.name}.incomplete") if self.lost_files else path


class Writer:
    manifest: Manifest  # once finished

    def __init__(self, zip_file: ZipFile) -> None:
        self._zip = zip_file

    def add(self, name: str, pieces: Iterable[bytes]) -> None:
        with self._zip.open(name, "w", force_zip64=True) as member:
            member.writelines(pieces)

    def add_table(self, name: str, columns: list[str], rows: Iterable[Sequence[object]]) -> TableEntry:
        count = 0
        with self._zip.open(f"tables/{name}", "w", force_zip64=True) as member:
            for row in rows:
                data = msgspec.msgpack.encode(tuple(row))
                member.write(_LENGTH.pack(len(data)) + data)
                count += 1
        return TableEntry(columns, count)

    def finish(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.add(_MANIFEST, [msgspec.json.format(msgspec.json.encode(manifest))])


class Reader:
    """The ZIP's checksums are checked as each member is read to its end."""

    def __init__(self, zip_file: ZipFile) -> None:
        self._zip = zip_file
        with self.open(_MANIFEST) as member:
            text = member.read()
        if msgspec.json.decode(text, type=_Versioned).format > _FORMAT:
            raise newer_backup(zip_file.filename)
        self.manifest = msgspec.json.decode(text, type=Manifest)

    def open(self, name: str) -> IO[bytes]:
        try:
            return self._zip.open(name)
        except (KeyError, RuntimeError):  # the second, for one that is marked as encrypted
            raise BadZipFile(f"it lacks {name}") from None

    def rows(self, table: str) -> Iterator[tuple[dict[str, object], int]]:
        """Each with its size in bytes."""
        entry, count = self.manifest.tables[table], 0
        with self.open(f"tables/{table}") as member:
            while header := member.read(_LENGTH.size):
                (size,) = _LENGTH.unpack(header)
                try:
                    row = msgspec.msgpack.decode(member.read(size), type=list)
                    yield dict(zip(entry.columns, row, strict=True)), size
                except ValueError:
                    raise BadZipFile(f"a row of {table} cannot be read") from None
                count += 1
        if count != entry.rows:
            raise BadZipFile(f"{table} has {count} of its {entry.rows} rows")


def newer_backup(path: object) -> BackupError:
    return BackupError(f"A newer release of gpupool made {path}. Upgrade gpupool, then restore it")


@contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """The file appears whole or not at all, for its owner's eyes only. It replaces only an earlier backup."""
    try:
        if path.exists() and not _is_backup(path):
            raise BackupError(f"{path} exists, and is not a backup. Name a new file")
        descriptor, draft = tempfile.mkstemp(".part", f"{path.name[:32]}.", path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as zip_file:
                    zip_file.comment = _MARK
                    yield (writer := Writer(zip_file))
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(writer.manifest.saved_as(path))
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise BackupError(f"Cannot write {path}: {error.strerror}. Put that right, or name another") from None


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    try:
        with ZipFile(path) as zip_file:
            yield Reader(zip_file)
    except _UNREADABLE as error:
        raise BackupError(
            f"{path} is damaged, or is not a backup ({error}). Give a file that `gpupool backup` made"
        ) from None
    except OSError as error:
        raise BackupError(f"Cannot read {path}: {error.strerror}. Check the file") from None


def _is_backup(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with ZipFile(path) as zip_file:
            return zip_file.comment == _MARK
    except BadZipFile:
        return False
