"""What a client can do with jobs: submit, follow, list, cancel and erase them."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import cache, partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, delete, insert

from gpupool.api.service import Caller
from gpupool.host.logs import request_id
from gpupool.protocol.events import TaskError
from gpupool.protocol.job_kinds import JOB_KINDS, job_order, job_type, means_default
from gpupool.protocol.jobs import (
    Job,
    JobError,
    JobList,
    JobRequest,
)
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import check_limit
from gpupool.protocol.task_types import media_bytes, needed_type
from gpupool.protocol.timing import Timing
from gpupool.server.dispatch import Dispatcher
from gpupool.server.jobs import forecast, ledger
from gpupool.server.jobs.idempotency import Once
from gpupool.server.jobs.kinds import StoredJob, Uploads, pack
from gpupool.server.jobs.ledger import Queue
from gpupool.server.jobs.owned import Owned, Record
from gpupool.server.jobs.retention import erase_where, expiring
from gpupool.server.jobs.runner import Runner
from gpupool.server.jobs.served import ServedModels
from gpupool.server.jobs.tables import job_inputs, jobs, queues
from gpupool.server.keys import Meter
from gpupool.server.store.database import Database

_JOBS = Owned(jobs, "job", jobs.c.lane == "job")


class _Standing(NamedTuple):
    """Of a job that is queued."""

    queue: Queue
    position: int
    pace: float | None


class Jobs:
    def __init__(
        self,
        db: Database,
        meter: Meter,
        dispatcher: Dispatcher,
        limits: Limits,
        retention_days: float | None,
        timing: Timing,
    ) -> None:
        self.db = db
        self.meter = meter
        self.limits = limits
        self.retention_days = retention_days
        self.timing = timing
        self.served = ServedModels(db, dispatcher, meter)
        self.runner = Runner(db, meter, dispatcher, self.served, timing)
        self._uploads: Uploads

    def use(self, uploads: Uploads) -> None:
        """Call it before the jobs run."""
        self._uploads = uploads
        self.runner.kinds |= {name: StoredJob(kind, self.db, uploads) for name, kind in JOB_KINDS.items()}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            chores = (self.runner.work(), expiring(self.retention_days, self._expire))
            tasks = [group.create_task(chore) for chore in chores]
            yield
            for task in tasks:
                task.cancel()

    async def submit(self, caller: Caller, request: JobRequest, idempotency_key: str | None) -> Job:
        """Returns once the job is on the disk."""
        once = Once(jobs, caller.key_id, idempotency_key, request)
        job_id = idempotency_key and await self.db.read(once.earlier)
        return await self.get(caller, job_id or await self._add(caller, request, once))

    async def get(self, caller: Caller, job_id: str) -> Job:
        def read(connection: Connection) -> list[tuple[Record, _Standing | None]]:
            return _standings(connection, [_JOBS.find(connection, caller.key_id, job_id)])

        [(row, standing)] = await self.db.read(read)
        return self._view(caller, row, standing)

    async def wait(self, caller: Caller, job_id: str, seconds: float | None) -> Job:
        """The job once it has ended, or as it stands after `seconds`."""
        with self.runner.waiters.watching(job_id.replace("\0", "")) as ended:
            if (job := await self.get(caller, job_id)).ended:
                return job
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await ended.wait()
        job = await self.get(caller, job_id)
        if self.runner.waiters.closed and not job.ended:
            raise TaskError(
                "unavailable", f"The server is shutting down. The job {job_id} is kept: ask again."
            )
        return job

    async def page(self, caller: Caller, limit: int, after: str | None, status: str | None) -> JobList:
        def read(connection: Connection) -> tuple[list[tuple[Record, _Standing | None]], bool]:
            rows, more = _JOBS.page(connection, caller.key_id, limit, after, status=status)
            return _standings(connection, rows), more

        found, more = await self.db.read(read)
        return JobList([self._view(caller, *each) for each in found], more)

    async def cancel(self, caller: Caller, job_id: str, *, purge: bool) -> Job:
        def write(connection: Connection) -> Record:
            _JOBS.find(connection, caller.key_id, job_id)
            ledger.end(connection, [(jobs.c.id == job_id, ledger.CANCELLED)], time.time())
            row = _JOBS.find(connection, caller.key_id, job_id)
            if purge:
                connection.execute(delete(jobs).filter_by(id=job_id))
            return row

        row = await self.db.write(write)
        self.runner.ended([job_id])
        return self._view(caller, row, None)

    async def backlog(self) -> list[tuple[str | None, str, int]]:
        return await self.db.read(forecast.backlog)

    async def _add(self, caller: Caller, request: JobRequest, once: Once) -> str:
        kind = job_type(request.type)
        region = request.region or request.preferred_region or caller.region
        if request.allow_cross_region is False and region is None:
            raise invalid(
                "region", "`allow_cross_region: false` needs a `region`. Name one, or leave it out."
            )
        unnamed = request.params.get("model") is None
        default = await self.served.resolve(caller, None, kind) if unnamed else None
        if means_default(kind, request.params):
            with suppress(TaskError):  # among several, it may be an alias
                default = await self.served.resolve(caller, None, kind)
        job_id = f"job_{uuid.uuid4().hex}"
        order = job_order(kind, request.params, job_id, "", self.limits, default)
        await self.meter.admit(caller, order.task.model)
        model = await self.served.resolve(caller, order.task.model, needed_type(order.task))
        packed = pack(replace(order, task=replace(order.task, model=model, request_id=request_id.get())))
        only_region = region if request.allow_cross_region is False else None
        name = hashlib.sha256(msgspec.json.encode([caller.key_id, model, only_region])).hexdigest()[:32]
        queue = Queue(name, caller.key_id, "job", model, only_region)
        row = ledger.new_job(queue, kind, caller) | {
            "id": job_id,
            "seed": ledger.new_seed(),
            "region": region,
            "priority": request.priority or 0,
            "file_id": order.file_id,
            "input_bytes": len(packed),
        }

        def write(connection: Connection) -> str:
            size = media_bytes(order.task)
            if order.file_id:
                size = self._uploads.hold(connection, caller.key_id, order.file_id)
                check_limit(self.limits, "max_audio_bytes", size, "file_id", "The size of the file in bytes")
            seconds = request.timeout_seconds or JOB_KINDS[kind].default_timeout(size)
            if earlier := once.insert(connection, row | {"timeout_seconds": seconds}):
                return earlier
            connection.execute(insert(job_inputs).values(id=job_id, input=packed))
            ledger.count_in(connection, queue, 1, len(packed), self.limits)
            return job_id

        accepted = await self.db.write(write)
        self.runner.queued()
        return accepted

    def _view(self, caller: Caller, row: Record, standing: _Standing | None) -> Job:
        completed = row.status == "completed"
        job = Job(
            job_id=row.id,
            type=row.type,
            model=row.model,
            status=row.status,
            priority=row.priority,
            result=msgspec.json.decode(row.outcome) if completed else None,
            error=msgspec.json.decode(row.outcome, type=JobError) if row.outcome and not completed else None,
            worker_id=row.worker_id,
            region=row.worker_region or row.region,
            attempts=row.attempt,
            created_at=_moment(row.created_at),
            started_at=row.started_at and _moment(row.started_at),
            completed_at=row.completed_at and _moment(row.completed_at),
        )
        if standing is None:
            return job
        queue, position, pace = standing
        outlook = self.runner.outlook(queue, caller)
        wait = (
            0.0 if position <= outlook.room else forecast.seconds_for(position - outlook.room, pace, outlook)
        )
        return replace(
            job, queue_position=position, estimated_wait_seconds=wait, waiting_reason=outlook.reason
        )

    async def _expire(self, cutoff: float) -> None:
        await erase_where(self.db, jobs, jobs.c.lane == "job", jobs.c.completed_at < cutoff)


def _standings(connection: Connection, rows: Sequence[Record]) -> list[tuple[Record, _Standing | None]]:
    pace = cache(partial(forecast.pace, connection))

    def standing(row: Record) -> _Standing | None:
        if row.status != "queued" or not (found := ledger.open_queues(connection, queues.c.id == row.queue)):
            return None
        return _Standing(
            found[0], forecast.position(connection, row.queue, row.priority, row.seq), pace(row.queue)
        )

    return [(row, standing(row)) for row in rows]


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
