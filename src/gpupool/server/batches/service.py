"""What a client can do with batches: create, follow, list, cancel, retry and erase them."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, get_args

import msgspec
from sqlalchemy import Connection, delete, func, insert, select, update

from gpupool.api.service import Caller
from gpupool.protocol.batches import (
    Batch,
    BatchRequest,
    BatchStatus,
    Deleted,
    Endpoint,
    LineError,
    Page,
    Progress,
    RequestCounts,
)
from gpupool.protocol.events import TaskError
from gpupool.protocol.openai.decoding import invalid
from gpupool.server.batches.blobs import Blobs
from gpupool.server.batches.files import FILES, Files, check_stored
from gpupool.server.batches.kind import LineJob
from gpupool.server.batches.lines import MAX_ERRORS, Contents, model_type, survey
from gpupool.server.batches.results import Finisher, results_so_far
from gpupool.server.batches.tables import batches
from gpupool.server.jobs import Jobs, forecast, ledger
from gpupool.server.jobs.idempotency import Once
from gpupool.server.jobs.ledger import Queue
from gpupool.server.jobs.owned import Owned, Record
from gpupool.server.jobs.retention import expiring, unless_overtaken
from gpupool.server.jobs.tables import jobs

_BATCHES = Owned(batches, "batch")
_DRAFT_DAYS = 1 / 24  # after which a blob that is still unfinished has no writer


class _State(NamedTuple):
    row: Record
    counts: Counter[str]  # of its lines, by status
    pace: float | None


class Batches:
    """Make it before `jobs` runs, which it teaches to read files and to run lines."""

    def __init__(self, jobs: Jobs, blobs: Blobs) -> None:
        self.limits = jobs.limits
        self.meter = jobs.meter
        self._jobs = jobs
        self._db = jobs.db
        self._runner = jobs.runner
        self._blobs = blobs
        self._finisher = Finisher(self._db, self._blobs)
        self.files = Files(self._db, self._blobs, self.limits)
        jobs.use(self.files)
        self._runner.kinds |= {each: LineJob(each, self._blobs, self.limits) for each in get_args(Endpoint)}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            chores = (
                self._finisher.work(self._runner.waiters.any_ended, self._jobs.timing.silence),
                expiring(self._jobs.retention_days, self._expire),
                expiring(_DRAFT_DAYS, lambda cutoff: asyncio.to_thread(self._blobs.remove_drafts, cutoff)),
            )
            tasks = [group.create_task(chore) for chore in chores]
            yield
            for task in tasks:
                task.cancel()

    async def create(self, caller: Caller, request: BatchRequest, idempotency_key: str | None) -> Batch:
        """Returns once every line has been checked, and queued on the disk."""
        once = Once(batches, caller.key_id, idempotency_key, request)
        batch_id = idempotency_key and await self._db.read(once.earlier)
        return await self.get(caller, batch_id or await self._add(caller, request, once))

    async def get(self, caller: Caller, batch_id: str) -> Batch:
        state = await self._db.read(
            lambda connection: _state(connection, _BATCHES.find(connection, caller.key_id, batch_id))
        )
        return self._view(caller, state)

    async def page(self, caller: Caller, limit: int, after: str | None) -> Page[Batch]:
        def read(connection: Connection) -> tuple[list[_State], bool]:
            rows, more = _BATCHES.page(connection, caller.key_id, limit, after)
            return [_state(connection, row) for row in rows], more

        states, more = await self._db.read(read)
        return Page.of(
            [self._view(caller, state) for state in states], [state.row.id for state in states], more
        )

    async def results(self, caller: Caller, batch_id: str) -> AsyncIterator[bytes]:
        await self._db.read(lambda connection: _BATCHES.find(connection, caller.key_id, batch_id))
        return results_so_far(self._db, batch_id)

    async def cancel(self, caller: Caller, batch_id: str) -> Batch:
        def write(connection: Connection) -> set[str]:
            _BATCHES.find(connection, caller.key_id, batch_id, lock=True)
            if ended := ledger.end(connection, [(jobs.c.queue == batch_id, ledger.CANCELLED)], time.time()):
                connection.execute(update(batches).filter_by(id=batch_id).values(cancelling_at=time.time()))
            return ended

        self._runner.ended(await self._db.write(write))
        return await self.get(caller, batch_id)

    async def retry(self, caller: Caller, batch_id: str) -> Batch:
        def write(connection: Connection) -> None:
            row = _BATCHES.find(connection, caller.key_id, batch_id, lock=True)
            if row.errors:
                raise TaskError(
                    "conflict", "The batch's file has bad lines. Correct them, and make a new batch."
                )
            check_stored(connection, caller.key_id, self.limits)
            if ledger.requeue(connection, _queue(row), self.limits):
                FILES.find(connection, caller.key_id, row.input_file_id, lock=True)
                afresh = dict.fromkeys(("output_file_id", "error_file_id", "cancelling_at", "ended_at"))
                connection.execute(
                    update(batches).filter_by(id=batch_id).values(**afresh, edition=row.edition + 1)
                )

        await self.meter.admit(caller, None)
        await self._db.write(write)
        self._runner.queued()
        return await self.get(caller, batch_id)

    async def remove(self, key_id: str, batch_id: str) -> Deleted:
        def write(connection: Connection) -> None:
            if _BATCHES.find(connection, key_id, batch_id, lock=True).ended_at is None:
                raise TaskError("conflict", "The batch has not ended. Cancel it, or wait for its end.")
            connection.execute(delete(jobs).filter_by(queue=batch_id))
            connection.execute(delete(batches).filter_by(id=batch_id))

        await self._db.write(write)
        return Deleted(batch_id, "batch")

    async def _add(self, caller: Caller, request: BatchRequest, once: Once) -> str:
        file = await self.files.get(caller, request.input_file_id)
        if file.purpose != "batch":
            raise invalid(
                "input_file_id",
                f"That file's purpose is `{file.purpose}`. Upload one with the purpose `batch`.",
            )
        await self.meter.admit(caller, None)

        def read() -> Contents:
            with self._blobs.reading(file.id) as source:
                return survey(source, request.endpoint, self.limits)

        contents = await asyncio.to_thread(read)
        batch_id, now, queue = f"batch_{uuid.uuid4().hex}", time.time(), None
        if not contents.errors:
            await self.meter.check(caller, contents.model)
            model = await self._jobs.served.resolve(caller, contents.model, model_type(request.endpoint))
            queue = Queue(batch_id, caller.key_id, "batch", model)
        row = {
            "id": batch_id,
            "endpoint": request.endpoint,
            "model": queue and queue.model,
            "input_file_id": file.id,
            "completion_window": request.completion_window or "24h",
            "labels": request.metadata,
            "errors": None if queue else msgspec.json.encode(contents.errors),
            "edition": 1,
            "created_at": now,
            "ended_at": None if queue else now,
        }

        def write(connection: Connection) -> str:
            FILES.find(connection, caller.key_id, file.id, lock=True)
            if earlier := once.insert(connection, row):
                return earlier
            if queue:
                check_stored(connection, caller.key_id, self.limits)
                size = sum(line.size for line in contents.lines)
                ledger.count_in(connection, queue, len(contents.lines), size, self.limits)
                common = ledger.new_job(queue, request.endpoint, caller) | {"file_id": file.id}
                lines = [
                    {
                        "id": f"batch_req_{batch_id.removeprefix('batch_')}_{index}",
                        "seed": ledger.new_seed(),
                        "custom_id": line.custom_id,
                        "input_offset": line.offset,
                        "input_bytes": line.size,
                    }
                    for index, line in enumerate(contents.lines)
                ]
                # With RETURNING, SQLAlchemy sends many rows in each statement.
                connection.execute(insert(jobs).returning(jobs.c.seq), [common | line for line in lines])
            return batch_id

        accepted = await self._db.write(write)
        self._runner.queued()
        return accepted

    def _view(self, caller: Caller, state: _State) -> Batch:
        row, counts, _ = state
        status, ended = _status(state), row.ended_at and int(row.ended_at)
        errors = row.errors and msgspec.json.decode(row.errors, type=list[LineError])
        return Batch(
            id=row.id,
            endpoint=row.endpoint,
            model=row.model,
            input_file_id=row.input_file_id,
            completion_window=row.completion_window,
            status=status,
            errors=Page(data=errors, has_more=len(errors) == MAX_ERRORS) if errors else None,
            output_file_id=row.output_file_id,
            error_file_id=row.error_file_id,
            created_at=int(row.created_at),
            in_progress_at=None if errors else int(row.created_at),
            finalizing_at=ended if status == "completed" else None,
            completed_at=ended if status == "completed" else None,
            failed_at=ended if status == "failed" else None,
            cancelling_at=row.cancelling_at and int(row.cancelling_at),
            cancelled_at=ended if status == "cancelled" else None,
            request_counts=RequestCounts(counts.total(), counts["completed"], counts["failed"]),
            metadata=row.labels,
            gpupool=self._progress(caller, state),
        )

    def _progress(self, caller: Caller, state: _State) -> Progress:
        row, counts, pace = state
        queued, running = counts["queued"], counts["running"]
        left, reason = None, None if row.ended_at else self._finisher.trouble
        if queued or running:
            outlook = self._runner.outlook(_queue(row), caller)
            left = forecast.seconds_for(queued + running, pace, outlook)
            reason = None if running and outlook.hopeful else outlook.reason
        return Progress(queued, running, counts["cancelled"], left, reason)

    async def _expire(self, cutoff: float) -> None:
        query = select(*batches.c["key_id", "id"]).where(batches.c.ended_at < cutoff)
        for key_id, batch_id in await self._db.read(lambda connection: connection.execute(query).all()):
            with unless_overtaken():
                await self.remove(key_id, batch_id)
        await self.files.expire(cutoff)
        await self.files.remove_orphans(cutoff)


def _queue(row: Record) -> Queue:
    return Queue(row.id, row.key_id, "batch", row.model)


def _state(connection: Connection, row: Record) -> _State:
    query = select(jobs.c.status, func.count()).filter_by(queue=row.id).group_by(jobs.c.status)
    counts = Counter(dict(connection.execute(query).all()))
    return _State(row, counts, None if row.ended_at else forecast.pace(connection, row.id))


def _status(state: _State) -> BatchStatus:
    row, counts, _ = state
    if row.errors:
        return "failed"
    if row.cancelling_at:
        return "cancelled" if row.ended_at else "cancelling"
    if row.ended_at:
        return "completed"
    return "in_progress" if counts["queued"] or counts["running"] else "finalizing"
