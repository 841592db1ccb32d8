"""Chooses the one replica whose reconciler decides, by a lock in the database.

The leader goes on while the database is away, since rings may need mending. Should the lock pass to another
meanwhile, it gives way as soon as it hears from that one.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from gpupool.protocol.events import TaskError
from gpupool.protocol.timing import Timing
from gpupool.server.bus import ELECTION, Bus, BusMessage, Leading
from gpupool.server.store.database import Database
from gpupool.server.store.locks import Office

log = logging.getLogger(__name__)

_VACANT_BEATS = 3  # without word from a leader that holds the lock, after which a replica tries for it


class Election:
    def __init__(self, db: Database, bus: Bus, timing: Timing) -> None:
        self._db = db
        self._bus = bus
        self._timing = timing
        self._office = Office(db.engine, "reconciler", timing.silence)
        self._term: int | None = None  # while it leads
        self._tenures = 0
        self._locked_at = self._spoke_at = 0.0
        self._vacant = 0  # beats
        self._unheard = 0  # beats without word from any leader
        self._has_lock = False  # as far as it knows
        self._lost_database = False

    def tenure(self) -> int | None:
        """None unless this replica leads. It differs each time that it comes to lead."""
        if self._term is not None:
            if not self._bus.connected:
                self._give_way("it cannot hear the other replicas")
            elif time.monotonic() - self._spoke_at > self._timing.silence - self._timing.beat:
                self._give_way("it stood still for too long")
        return None if self._term is None else self._tenures

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A replica that joins others enters once it has heard of their workers and models."""
        async with (
            self._office.opened(),
            self._bus.subscribe(ELECTION, self._hear),
            asyncio.TaskGroup() as group,
        ):
            await self._try_for_lock()
            tasks = [group.create_task(chore) for chore in (self._keep_speaking(), self._keep_standing())]
            if self._term is None:
                await asyncio.sleep(1.5 * self._timing.beat)
            yield
            for task in tasks:
                task.cancel()

    def _hear(self, news: BusMessage) -> None:
        assert isinstance(news, Leading)
        self._unheard = 0
        if news.locked:
            self._vacant = 0
        if self._term is not None and news.term > self._term:
            self._give_way("another has the lock")

    async def _keep_speaking(self) -> NoReturn:
        """Apart from the lock's upkeep, which a frozen database holds up."""
        timing = self._timing
        while True:
            if self.tenure() and self._term:
                self._spoke_at = now = time.monotonic()
                self._bus.publish(ELECTION, Leading(self._term, now - self._locked_at < timing.silence))
            await asyncio.sleep(timing.beat)
            connected = self._bus.connected
            self._vacant, self._unheard = (self._vacant + 1) * connected, (self._unheard + 1) * connected

    async def _keep_standing(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._timing.beat)
            if self.tenure():
                await self._try_for_lock()
            elif self._has_lock:
                await self._office.leave()
                self._has_lock = False
            elif self._lost_database:
                await self._await_database()
            elif self._vacant >= _VACANT_BEATS:
                await self._try_for_lock()

    async def _try_for_lock(self) -> None:
        led, asked_at = self._term is not None, time.monotonic()
        try:
            term = await self._office.hold()
        except TaskError:
            self._has_lock, self._lost_database = False, True
            return
        self._has_lock, self._lost_database = term is not None, False
        if term is None:
            self._give_way("another has the lock")
            if self._unheard > 2 * self._timing.beats(self._timing.silence):
                log.warning("The leading replica cannot be heard. Give every replica the same --nats-url")
                self._unheard = -(2**62)  # said once
        elif self._term is not None:
            self._term, self._locked_at = term, asked_at
        elif not led and time.monotonic() - asked_at < self._timing.silence / 2:
            self._term, self._locked_at, self._spoke_at = term, asked_at, time.monotonic()
            self._tenures += 1
            self._bus.publish(ELECTION, Leading(term, True))  # before it decides, so that any other stops
            log.info("This replica now places the pool's models")

    async def _await_database(self) -> None:
        """Once that is back, a leader that went on without it gets the first chance at the lock."""
        try:
            await self._db.read(lambda connection: None)
        except TaskError:
            return
        self._lost_database, self._vacant = False, 0

    def _give_way(self, reason: str) -> None:
        if self._term is not None:
            self._term, self._vacant = None, 0
            log.info("This replica no longer places the pool's models, since %s", reason)
