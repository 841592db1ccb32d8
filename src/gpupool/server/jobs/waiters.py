"""Wakes whoever waits for a job to end."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from sqlalchemy import Connection, select

from gpupool.server.jobs.ledger import OPEN
from gpupool.server.jobs.tables import jobs
from gpupool.server.store.database import Database
from gpupool.server.store.slices import slices


class Waiters:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._events: dict[str, set[asyncio.Event]] = {}
        self.any_ended = asyncio.Event()
        self.closed = False  # the server is stopping

    @contextmanager
    def watching(self, job_id: str) -> Iterator[asyncio.Event]:
        event = asyncio.Event()
        events = self._events.setdefault(job_id, set())
        events.add(event)
        if self.closed:
            event.set()
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._events[job_id]

    def wake(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            self.any_ended.set()
            for event in self._events.get(job_id, ()):
                event.set()

    def close(self) -> None:
        self.closed = True
        self.wake(self._events)

    async def catch_up(self) -> None:
        """Finds the jobs that ended on other servers."""
        if watched := set(self._events):
            self.wake(watched - await self._db.read(partial(_still_open, watched)))


def _still_open(job_ids: Iterable[str], connection: Connection) -> set[str]:
    query = select(jobs.c.id).where(jobs.c.status.in_(OPEN))
    return {id_ for part in slices(job_ids) for id_ in connection.scalars(query.where(jobs.c.id.in_(part)))}
