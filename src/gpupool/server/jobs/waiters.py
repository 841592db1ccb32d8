"""Wakes whoever waits for a job to end."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sqlalchemy import select

from gpupool.server.jobs.ledger import OPEN
from gpupool.server.jobs.tables import jobs
from gpupool.server.store.database import Database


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
        """One query finds the jobs that ended on other servers."""
        if watched := set(self._events):
            query = select(jobs.c.id).where(jobs.c.id.in_(watched), jobs.c.status.in_(OPEN))
            self.wake(watched - await self._db.read(lambda connection: set(connection.scalars(query))))
