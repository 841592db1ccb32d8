"""Keeps the contents of files in the database, where every replica finds them."""

import asyncio
import io
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from sqlalchemy import Connection, Integer, LargeBinary, cast, delete, func, insert, select, update

from gpupool.server.batches.blobs import Blobs, FolderBlobs, deleted, disk_errors
from gpupool.server.batches.tables import blob_parts, files
from gpupool.server.store.database import Database
from gpupool.server.store.locks import exclusive

PART_BYTES = 2**20
_WRITERS = 2  # at once. Each takes a connection for as long as its file needs


def put(connection: Connection, name: str, source: IO[bytes]) -> None:
    """A blob that is there already stands: two replicas may each write a batch's results."""
    exclusive(connection, f"blob {name}")
    now = time.time()
    if not connection.execute(update(blob_parts).filter_by(name=name).values(written_at=now)).rowcount:
        for start in count(0, PART_BYTES):  # the last part is short, and may be empty
            data = source.read(PART_BYTES)
            connection.execute(insert(blob_parts).values(name=name, start=start, data=data, written_at=now))
            if len(data) < PART_BYTES:
                return


def parts(connection: Connection, name: str) -> Iterator[bytes]:
    """Raises `TaskError` if there is no such blob."""
    for start in count(0, PART_BYTES):
        yield (data := _within_part(name, start, PART_BYTES, connection))
        if len(data) < PART_BYTES:
            return


def _within_part(name: str, offset: int, size: int, connection: Connection) -> bytes:
    """At most `size` bytes, up to the end of the part."""
    skipped = offset % PART_BYTES
    bounds = cast(skipped + 1, Integer), cast(min(size, PART_BYTES), Integer)
    query = select(func.substr(blob_parts.c.data, *bounds, type_=LargeBinary))
    row = connection.execute(query.filter_by(name=name, start=offset - skipped)).first()
    if row is None:
        raise deleted()
    return row[0] or b""


async def open_blobs(db: Database, folder: Path) -> Blobs:
    if not db.shared:
        return FolderBlobs(folder)
    blobs = DatabaseBlobs(db)
    await asyncio.to_thread(blobs.take_in, folder)
    return blobs


class DatabaseBlobs:
    """Implements `Blobs`."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._turns = threading.Semaphore(_WRITERS)

    def path(self, name: str) -> None:
        return None

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        def keep(connection: Connection) -> None:
            draft.seek(0)
            put(connection, name, draft)

        with disk_errors(), tempfile.SpooledTemporaryFile(PART_BYTES) as draft:
            yield draft
            with self._turns:
                self._db.transact(keep, writes=True)

    @contextmanager
    def reading(self, name: str) -> Iterator[IO[bytes]]:
        with io.BufferedReader(_Reader(self._db, name), PART_BYTES) as file:
            yield file

    def read(self, name: str, offset: int, size: int) -> bytes:
        def read(connection: Connection) -> bytes:
            found = bytearray()
            while len(found) != size:
                wanted = PART_BYTES if size < 0 else size - len(found)
                found += (data := _within_part(name, offset + len(found), wanted, connection))
                if not data:
                    break
            return bytes(found)

        return self._db.transact(read)

    def remove(self, name: str) -> None:
        self._erase(blob_parts.c.name == name)

    def written_before(self, cutoff: float) -> list[str]:
        query = select(blob_parts.c.name).filter_by(start=0).where(blob_parts.c.written_at < cutoff)
        return self._db.transact(lambda connection: list(connection.scalars(query)))

    def remove_drafts(self, cutoff: float) -> None:
        named = select(files.c.id).filter_by(id=blob_parts.c.name).exists()
        self._erase(blob_parts.c.written_at < cutoff, ~named)

    def take_in(self, folder: Path) -> None:
        """Copies the contents that a server had kept in its folder, of files that have none here."""
        kept = select(blob_parts.c.name).filter_by(name=files.c.id).exists()
        for name in self._db.transact(lambda each: each.scalars(select(files.c.id).where(~kept)).all()):
            with disk_errors(), suppress(FileNotFoundError), (folder / name).open("rb") as source:
                self._db.transact(partial(put, name=name, source=source), writes=True)

    def _erase(self, *where: Any) -> None:
        self._db.transact(
            lambda connection: connection.execute(delete(blob_parts).where(*where)), writes=True
        )


class _Reader(io.RawIOBase):
    """Each read is a transaction of its own, so that a slow client holds no connection."""

    def __init__(self, db: Database, name: str) -> None:
        self._db = db
        self._name = name
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._db.transact(partial(_within_part, self._name, self._offset, len(buffer)))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
