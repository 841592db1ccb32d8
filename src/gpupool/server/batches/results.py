"""Writes out the results of a batch's lines: those so far for a client, and at its end as files."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec
from sqlalchemy import Connection, select, update

from gpupool.api.openai.envelope import escape_separators
from gpupool.protocol.batches import LineResponse, ResultLine
from gpupool.protocol.events import TaskError
from gpupool.protocol.jobs import JobError
from gpupool.server.batches.blobs import Blobs
from gpupool.server.batches.files import enter, results_prefix
from gpupool.server.batches.tables import batches, files
from gpupool.server.jobs.owned import Record
from gpupool.server.jobs.tables import jobs, queues
from gpupool.server.store.database import Database

_FILES = {"output": ("completed",), "error": ("failed", "cancelled")}  # the lines in each, by status
_SLICE = 256  # lines read at a time

log = logging.getLogger(__name__)


async def results_so_far(db: Database, batch_id: str) -> AsyncIterator[bytes]:
    after: int | None = 0
    while after is not None:
        text, after = await db.read(partial(_slice, batch_id, (*_FILES["output"], *_FILES["error"]), after))
        yield text


def _slice(
    batch_id: str, statuses: Collection[str], after: int, connection: Connection
) -> tuple[bytes, int | None]:
    """Some lines of JSON, and where the next begin if there may be more."""
    query = select(*jobs.c["seq", "id", "custom_id", "status", "outcome"]).filter_by(queue=batch_id)
    rows = connection.execute(query.where(jobs.c.seq > after).order_by(jobs.c.seq).limit(_SLICE)).all()
    text = msgspec.json.Encoder().encode_lines([_line(row) for row in rows if row.status in statuses])
    return escape_separators(text), rows[-1].seq if len(rows) == _SLICE else None


def _line(row: Record) -> ResultLine:
    if row.status == "completed":
        return ResultLine(row.id, row.custom_id, LineResponse(200, row.id, msgspec.Raw(row.outcome)), None)
    return ResultLine(row.id, row.custom_id, None, msgspec.json.decode(row.outcome, type=JobError))


class Finisher:
    """Any number of servers may finish one batch at once: they write the same files, and one commits."""

    def __init__(self, db: Database, blobs: Blobs) -> None:
        self._db = db
        self._blobs = blobs
        self.trouble: str | None = None

    async def work(self, wake: asyncio.Event, pause: float) -> NoReturn:
        """Looks when woken, and after each `pause` for the batches that other servers left."""
        while True:
            wake.clear()
            try:
                for batch in await self._db.read(_drained):
                    await self._finish(batch)
            except TaskError as error:
                if self.trouble is None:
                    log.warning("A batch's files will be written later. %s", error)
                self.trouble = str(error)
                await asyncio.sleep(pause)
                continue
            self.trouble = None
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await wake.wait()

    async def _finish(self, batch: Record) -> None:
        names = {role: f"{results_prefix(batch.id)}{role}-{batch.edition}" for role in _FILES}
        loop = asyncio.get_running_loop()

        def write_out(role: str) -> int:
            with self._blobs.writing(names[role]) as blob:
                after: int | None = 0
                while after is not None:
                    reading = self._db.read(partial(_slice, batch.id, _FILES[role], after))
                    text, after = asyncio.run_coroutine_threadsafe(reading, loop).result()
                    blob.write(text)
                return blob.tell()

        sizes = {role: await asyncio.to_thread(write_out, role) for role in _FILES}

        def commit(connection: Connection) -> set[str]:
            """Gives the blobs that a row names."""
            filled = [role for role in _FILES if sizes[role]]
            ending = update(batches).filter_by(id=batch.id, edition=batch.edition, ended_at=None)
            named = {f"{role}_file_id": names[role] for role in filled}
            if connection.execute(ending.values(ended_at=time.time(), **named)).rowcount:
                for role in filled:
                    filename = f"{batch.id}_{role}.jsonl"
                    enter(connection, names[role], batch.key_id, filename, "batch_output", sizes[role])
            return set(connection.scalars(select(files.c.id).where(files.c.id.in_(names.values()))))

        for name in set(names.values()) - await self._db.write(commit):
            await asyncio.to_thread(self._blobs.remove, name)


def _drained(connection: Connection) -> Sequence[Record]:
    has_open_lines = select(queues.c.id).filter_by(id=batches.c.id).exists()
    query = select(*batches.c["id", "key_id", "edition"]).filter_by(ended_at=None).where(~has_open_lines)
    return connection.execute(query).all()
