"""Every change of a job's state, as SQL that holds when several servers run it at once.

Each statement names the state that it expects, and a claim's statements name its attempt too. So whichever
write ends a job first stands, and any later one changes nothing.
"""

import random
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, and_, bindparam, delete, func, select, tuple_, update

from gpupool.api.service import Caller
from gpupool.protocol.events import TaskError
from gpupool.protocol.jobs import JobError
from gpupool.protocol.limits import Limits
from gpupool.server.jobs.tables import job_inputs, jobs, queues
from gpupool.server.store.locks import exclusive
from gpupool.server.store.slices import slices
from gpupool.server.store.upsert import upsert

OPEN = ("queued", "running")
_UNSTARTED = {"status": "queued", "lease_until": None, "started_at": None}
_UNSERVED = {"worker_id": None, "worker_region": None}


@dataclass(frozen=True)
class Queue:
    id: str
    key_id: str
    lane: Literal["job", "batch"]
    model: str
    only_region: str | None = None


@dataclass(frozen=True)
class Claim:
    """The right to run a job, while its row is running under this attempt."""

    id: str
    attempt: int
    queue: Queue
    type: str
    user_id: str | None
    priority: int
    region: str | None
    timeout_seconds: float | None
    seed: int
    vanished: list[str] | None
    file_id: str | None
    input_offset: int
    input_bytes: int


@dataclass(frozen=True)
class Ending:
    status: Literal["completed", "failed", "cancelled"]
    outcome: bytes

    @classmethod
    def failed(cls, code: str, message: str, param: str | None = None) -> "Ending":
        return cls("failed", msgspec.json.encode(JobError(code, message, param)))


CANCELLED = Ending("cancelled", msgspec.json.encode(JobError("cancelled", "It was cancelled.")))
_CLAIMED = [jobs.c[name] for name in Claim.__annotations__ if name != "queue"]


def open_queues(connection: Connection, *where: ColumnElement[bool]) -> list[Queue]:
    columns = (queues.c[name] for name in Queue.__annotations__)
    return [Queue(*row) for row in connection.execute(select(*columns).where(*where))]


def new_job(queue: Queue, kind: str, caller: Caller) -> dict[str, object]:
    """The columns that a job and a batch's line fill alike."""
    return {
        "queue": queue.id,
        "key_id": queue.key_id,
        "user_id": caller.user,
        "lane": queue.lane,
        "type": kind,
        "model": queue.model,
        "priority": 0,
        "region": caller.region,
        "status": "queued",
        "attempt": 0,
        "created_at": time.time(),
    }


def new_seed() -> int:
    return random.getrandbits(63)


def count_in(connection: Connection, queue: Queue, count: int, size: int, limits: Limits) -> None:
    """Enters jobs that this transaction has queued. Raises `TaskError` if their key has too many."""
    exclusive(connection, f"queues {queue.key_id} {queue.lane}")
    connection.execute(
        upsert(connection, queues)
        .values(**asdict(queue), open_jobs=count, open_bytes=size)
        .on_conflict_do_update(
            index_elements=[queues.c.id],
            set_={"open_jobs": queues.c.open_jobs + count, "open_bytes": queues.c.open_bytes + size},
        )
    )
    sums = select(func.sum(queues.c.open_jobs), func.sum(queues.c.open_bytes))
    count, size = connection.execute(sums.filter_by(key_id=queue.key_id, lane=queue.lane)).one()
    bounds = {
        "job": [
            ("max_queued_jobs", count, "number of jobs"),
            ("max_queued_job_bytes", size, "size of the jobs"),
        ],
        "batch": [("max_queued_lines", count, "number of batch lines")],
    }
    for limit, amount, subject in bounds[queue.lane]:
        if amount > getattr(limits, limit):
            raise TaskError("rate_limited", limits.excess(limit, f"The {subject} that this key has waiting"))


def peek(connection: Connection, queue: Queue, count: int) -> list[tuple[int, int]]:
    """The (-priority, seq) of the jobs that are next, passing over those that another server is claiming."""
    query = (
        select(jobs.c.priority, jobs.c.seq)
        .filter_by(queue=queue.id, status="queued")
        .order_by(jobs.c.priority.desc(), jobs.c.seq)
        .limit(count)
        .with_for_update(skip_locked=True)
    )
    return [(-priority, seq) for priority, seq in connection.execute(query)]


def claim(connection: Connection, chosen: dict[int, Queue], now: float, lease: float) -> list[Claim]:
    """`chosen` is by seq, and the claims keep its order."""
    taking = (
        update(jobs)
        .where(jobs.c.status == "queued")
        .values(status="running", attempt=jobs.c.attempt + 1, started_at=now, lease_until=now + lease)
        .returning(jobs.c.seq, *_CLAIMED)
    )
    rows = (row for part in slices(chosen) for row in connection.execute(taking.where(jobs.c.seq.in_(part))))
    claims = {seq: Claim(id_, attempt, chosen[seq], *rest) for seq, id_, attempt, *rest in rows}
    return [claims[seq] for seq in chosen if seq in claims]


def held(*claims: Claim) -> ColumnElement[bool]:
    return and_(
        jobs.c.id.in_([each.id for each in claims]),  # SQLite finds no index for the pairs alone
        tuple_(jobs.c.id, jobs.c.attempt).in_([(each.id, each.attempt) for each in claims]),
        jobs.c.status == "running",
    )


def renew(connection: Connection, claims: Collection[Claim], until: float) -> set[str]:
    """Gives the ids of those that are still held."""
    renewal = update(jobs).values(lease_until=until).returning(jobs.c.id)
    return {id_ for part in slices(claims) for id_ in connection.scalars(renewal.where(held(*part)))}


def assign(connection: Connection, claim: Claim, worker_id: str, region: str) -> None:
    connection.execute(update(jobs).where(held(claim)).values(worker_id=worker_id, worker_region=region))


def release(connection: Connection, claim: Claim, vanished: Sequence[str]) -> None:
    """The job keeps its place in the queue."""
    connection.execute(update(jobs).where(held(claim)).values(**_UNSTARTED, **_UNSERVED, vanished=vanished))


def reap(connection: Connection, now: float) -> bool:
    """Queues again the jobs whose servers have gone quiet. True if there were any."""
    lapsed = (jobs.c.status == "running", jobs.c.lease_until < now)
    free = select(jobs.c.seq).where(*lapsed).with_for_update(skip_locked=True)
    reaping = update(jobs).where(jobs.c.seq.in_(free), *lapsed).values(**_UNSTARTED, **_UNSERVED)
    return connection.execute(reaping).rowcount > 0


def end(
    connection: Connection, endings: Sequence[tuple[ColumnElement[bool], Ending]], now: float
) -> set[str]:
    """Ends the open jobs that match each condition, and gives their ids."""
    rows: list[Row[Any, Any, Any, Any]] = []
    for where, ending in endings:
        rows += connection.execute(
            update(jobs)
            .where(where, jobs.c.status.in_(OPEN))
            .values(status=ending.status, outcome=ending.outcome, completed_at=now, lease_until=None)
            .returning(jobs.c.id, jobs.c.queue, jobs.c.lane, jobs.c.input_bytes)
        )
    if inline := [{"ended": row.id} for row in rows if row.lane == "job"]:
        connection.execute(delete(job_inputs).where(job_inputs.c.id == bindparam("ended")), inline)
    counts, sizes = Counter[str](), Counter[str]()
    for row in rows:
        counts[row.queue] += 1
        sizes[row.queue] += row.input_bytes
    for queue in sorted(counts):  # in one order everywhere, or two servers could each wait for the other
        connection.execute(
            update(queues)
            .filter_by(id=queue)
            .values(
                open_jobs=queues.c.open_jobs - counts[queue], open_bytes=queues.c.open_bytes - sizes[queue]
            )
        )
        connection.execute(delete(queues).filter_by(id=queue, open_jobs=0))
    return {row.id for row in rows}


def requeue(connection: Connection, queue: Queue, limits: Limits) -> bool:
    """Opens again a queue's failed and cancelled jobs, whose inputs must be in a file. True if it had any."""
    sizes = connection.scalars(
        update(jobs)
        .where(jobs.c.queue == queue.id, jobs.c.status.in_(("failed", "cancelled")))
        .values(**_UNSTARTED, **_UNSERVED, completed_at=None, outcome=None, vanished=None)
        .returning(jobs.c.input_bytes)
    ).all()
    if sizes:
        count_in(connection, queue, len(sizes), sum(sizes), limits)
    return bool(sizes)
