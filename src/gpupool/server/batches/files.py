"""A key's files: each is a row, and a blob that was on the disk before the row was."""

import asyncio
import shutil
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import IO

from sqlalchemy import Connection, Select, delete, func, insert, select

from gpupool.api.service import Caller
from gpupool.protocol.batches import Deleted, File, Page
from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from gpupool.server.batches.blobs import Blobs
from gpupool.server.batches.lines import split
from gpupool.server.batches.tables import batches, files
from gpupool.server.jobs.ledger import OPEN
from gpupool.server.jobs.owned import Owned, Record
from gpupool.server.jobs.retention import unless_overtaken
from gpupool.server.jobs.tables import jobs, queues
from gpupool.server.store.database import Database
from gpupool.server.store.locks import exclusive
from gpupool.server.store.slices import slices

FILES = Owned(files, "file")

_LONGEST_NAME = 255
_CHUNK_BYTES = 2**20


class Files:
    def __init__(self, db: Database, blobs: Blobs, limits: Limits) -> None:
        self._db = db
        self._blobs = blobs
        self._limits = limits

    async def add(self, caller: Caller, source: IO[bytes], filename: str, purpose: str) -> File:
        file_id = f"file-{uuid.uuid4().hex}"
        size = await asyncio.to_thread(self._keep, source, file_id, purpose)

        def write(connection: Connection) -> Record:
            exclusive(connection, f"files {caller.key_id}")
            enter(connection, file_id, caller.key_id, filename, purpose, size)
            check_stored(connection, caller.key_id, self._limits)
            return FILES.find(connection, caller.key_id, file_id)

        try:
            return _view(await self._db.write(write))
        except TaskError as error:
            if not (self._db.shared and error.failure.code == "unavailable"):  # else it may have committed
                await asyncio.to_thread(self._blobs.remove, file_id)
            raise

    async def get(self, caller: Caller, file_id: str) -> File:
        return _view(await self._db.read(lambda connection: FILES.find(connection, caller.key_id, file_id)))

    async def locate(self, caller: Caller, file_id: str) -> tuple[File, Path | None]:
        file = await self.get(caller, file_id)
        return file, self._blobs.path(file.id)

    async def contents(self, file: File) -> AsyncIterator[bytes]:
        for offset in range(0, file.bytes, _CHUNK_BYTES):
            yield await asyncio.to_thread(self._blobs.read, file.id, offset, _CHUNK_BYTES)

    def hold(self, connection: Connection, key_id: str, file_id: str) -> int:
        size: int = FILES.find(connection, key_id, file_id, lock=True).bytes
        return size

    def read(self, file_id: str) -> bytes:
        return self._blobs.read(file_id, 0, -1)

    async def page(
        self, caller: Caller, limit: int, after: str | None, purpose: str | None, *, oldest_first: bool
    ) -> Page[File]:
        rows, more = await self._db.read(
            lambda connection: FILES.page(
                connection, caller.key_id, limit, after, oldest_first=oldest_first, purpose=purpose
            )
        )
        return Page.of([_view(row) for row in rows], [row.id for row in rows], more)

    async def remove(self, key_id: str, file_id: str) -> Deleted:
        await self._db.write(partial(_forget, key_id, file_id))
        await asyncio.to_thread(self._blobs.remove, file_id)
        return Deleted(file_id, "file")

    async def expire(self, cutoff: float) -> None:
        """An input stays for as long as its batch, whose lines may yet be tried again, or its job is open."""
        in_batch = select(batches.c.id).filter_by(input_file_id=files.c.id).exists()
        in_use = in_batch | _open_jobs(files.c.key_id, files.c.id).exists()
        query = select(files.c.key_id, files.c.id).where(files.c.created_at < cutoff, ~in_use)
        for key_id, file_id in await self._db.read(lambda connection: connection.execute(query).all()):
            with unless_overtaken():
                await self.remove(key_id, file_id)

    async def remove_orphans(self, cutoff: float) -> None:
        """Blobs that no row names, as a server leaves that dies between the two."""
        for names in slices(await asyncio.to_thread(self._blobs.written_before, cutoff)):
            for name in await self._db.read(partial(_orphans, names)):
                await asyncio.to_thread(self._blobs.remove, name)

    def _keep(self, source: IO[bytes], name: str, purpose: str) -> int:
        if purpose == "batch":
            for _ in split(source, self._limits):
                pass
        source.seek(0)
        with self._blobs.writing(name) as blob:
            shutil.copyfileobj(source, blob)
            return blob.tell()


def enter(connection: Connection, file_id: str, key_id: str, filename: str, purpose: str, size: int) -> None:
    name = filename[:_LONGEST_NAME].replace("\0", "")
    row = {"id": file_id, "key_id": key_id, "filename": name, "purpose": purpose, "bytes": size}
    connection.execute(insert(files).values(**row, created_at=time.time()))


def check_stored(connection: Connection, key_id: str, limits: Limits) -> None:
    """Call it before any work that adds a file. A batch's results are kept even if they pass the limit."""
    stored = connection.scalar(select(func.sum(files.c.bytes)).filter_by(key_id=key_id))
    if stored and stored > limits.max_stored_bytes:
        excess = limits.excess("max_stored_bytes", "The size of this key's files in bytes")
        raise TaskError("forbidden", f"{excess} Deleting files makes room.")


def results_prefix(batch_id: str) -> str:
    """How the ids of a batch's files of results begin."""
    return f"file-{batch_id.removeprefix('batch_')}-"


def _orphans(names: list[str], connection: Connection) -> list[str]:
    """An open batch may be writing its results again this moment, under the name of an old blob."""
    awaited = tuple(map(results_prefix, connection.scalars(select(batches.c.id).filter_by(ended_at=None))))
    named = set(connection.scalars(select(files.c.id).where(files.c.id.in_(names))))
    return [name for name in names if name not in named and not name.startswith(awaited)]


def _forget(key_id: str, file_id: str, connection: Connection) -> None:
    FILES.find(connection, key_id, file_id, lock=True)
    open_batches = select(batches.c.id).filter_by(input_file_id=file_id, ended_at=None)
    if user := connection.scalar(open_batches) or connection.scalar(_open_jobs(key_id, file_id)):
        raise TaskError("conflict", f"{user} still reads this file. Cancel it, or wait for its end.")
    connection.execute(delete(files).filter_by(id=file_id))


def _open_jobs(key_id: object, file_id: object) -> Select[str]:
    """Found through the key's queues, so that the jobs that have ended are not read."""
    open_queues = select(queues.c.id).filter_by(key_id=key_id, lane="job").correlate(files)
    waiting = select(jobs.c.id).where(jobs.c.queue.in_(open_queues), jobs.c.status.in_(OPEN))
    return waiting.filter_by(file_id=file_id)


def _view(row: Record) -> File:
    return File(
        id=row.id, bytes=row.bytes, created_at=int(row.created_at), filename=row.filename, purpose=row.purpose
    )
