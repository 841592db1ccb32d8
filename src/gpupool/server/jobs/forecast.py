"""Tells where a job stands in its queue, and how fast the queue moves."""

from collections.abc import Iterable

from sqlalchemy import ColumnElement, Connection, func, select

from gpupool.server.jobs.tables import jobs, queues
from gpupool.server.terms import Outlook

COUNTED = 1000  # places. Further back, a job's position is given as the length of its queue
_SAMPLE = 64  # completed jobs that the pace is taken from


def position(connection: Connection, queue: str, priority: int, seq: int) -> int:
    def count(*ahead: ColumnElement[bool]) -> int:
        rows = select(jobs.c.seq).filter_by(queue=queue, status="queued").where(*ahead).limit(COUNTED)
        return connection.execute(select(func.count()).select_from(rows.subquery())).scalar_one()

    # Apart, because each is then one range of the index.
    ahead = count(jobs.c.priority > priority) + count(jobs.c.priority == priority, jobs.c.seq < seq)
    if ahead < COUNTED:
        return ahead + 1
    return connection.scalar(select(queues.c.open_jobs).filter_by(id=queue)) or 1


def backlog(connection: Connection) -> list[tuple[str | None, str, int]]:
    """For each queue, the region that it is held to, its lane, and how many of its jobs are queued."""
    running = select(func.count()).select_from(jobs).filter_by(queue=queues.c.id, status="running")
    query = select(queues.c.only_region, queues.c.lane, queues.c.open_jobs - running.scalar_subquery())
    return [(region, lane, count) for region, lane, count in connection.execute(query) if count > 0]


def pace(connection: Connection, queue: str) -> float | None:
    """Seconds for each job, as the latest went: under their share of the pool, and however many at once."""
    runs = connection.execute(
        select(jobs.c.started_at, jobs.c.completed_at)
        .filter_by(queue=queue, status="completed")
        .order_by(jobs.c.completed_at.desc())
        .limit(_SAMPLE)
    ).all()
    return busy_seconds((start, end) for start, end in runs) / len(runs) if runs else None


def seconds_for(count: int, pace: float | None, outlook: Outlook) -> float | None:
    """None where no machine could work on them now, since nobody knows when one will be back."""
    if pace is None or not outlook.hopeful:
        return None
    return round(count * pace, 1)


def busy_seconds(runs: Iterable[tuple[float, float]]) -> float:
    """The time during which at least one ran."""
    total = reached = 0.0
    for start, end in sorted(runs):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
