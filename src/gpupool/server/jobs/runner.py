"""Claims jobs as far as the pool has room, holds their leases, and records how they end.

Each round is one transaction: verdicts, then leases, then new claims. So while the database takes no
writes, results wait in memory and nothing more starts; and a server never reaps what it still runs.
"""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, NoReturn

from sqlalchemy import Connection, and_

from gpupool.api.service import Caller
from gpupool.protocol.events import TaskError
from gpupool.protocol.timing import Timing
from gpupool.server.dispatch import Dispatcher
from gpupool.server.jobs import ledger
from gpupool.server.jobs.kinds import Kind
from gpupool.server.jobs.ledger import Claim, Ending, Queue
from gpupool.server.jobs.run import Run
from gpupool.server.jobs.served import ServedModels
from gpupool.server.jobs.tables import jobs
from gpupool.server.jobs.turns import Turns
from gpupool.server.jobs.waiters import Waiters
from gpupool.server.keys import Meter
from gpupool.server.store.database import Database
from gpupool.server.terms import Outlook, Terms

_TICKS_PER_LEASE = 10
_TRY_AGAIN = re.compile(r"(\. Try|, then try) again( later)?\.$")  # wrong advice for work that is kept
_MOST_AT_ONCE = 256  # claims for one model in one round

log = logging.getLogger(__name__)


class _Verdict(NamedTuple):
    claim: Claim
    ending: Ending | None  # None: back to the queue
    worker: tuple[str, str] | None
    vanished: list[str]


@dataclass
class _Held:
    run: Run
    task: asyncio.Task[Ending | None]
    recorded_worker: str | None = None

    @property
    def worker(self) -> tuple[str, str] | None:
        """Its id and region, if the job's row does not show them yet."""
        stream = self.run.stream
        if stream is None or stream.worker.worker == self.recorded_worker:
            return None
        return stream.worker.worker, stream.worker.status.region.replace("\0", "")

    def verdict(self) -> _Verdict:
        ending = None if self.task.cancelled() else self.task.result()
        return _Verdict(self.run.claim, ending, self.worker, self.run.vanished)


class Runner:
    def __init__(
        self, db: Database, meter: Meter, dispatcher: Dispatcher, served: ServedModels, timing: Timing
    ) -> None:
        self.kinds: dict[str, Kind] = {}
        self.waiters = Waiters(db)
        self._trouble: str | None = None  # why the latest round could not be written
        self._db = db
        self._meter = meter
        self._dispatcher = dispatcher
        self._served = served
        self._lease = timing.silence
        self._turns = Turns()
        self._held: dict[str, _Held] = {}  # by job, until its verdict is written or its claim is lost
        self._queues: set[Queue] | None = None  # those that may have a job queued. None: look again
        self._resting: set[Queue] = set()  # these gave a job back, and start no other until the next tick
        self._next_tick = 0.0
        self._renewed_at = time.monotonic()
        self._reap_from = 0.0
        self._wake = asyncio.Event()
        self._dropped = asyncio.Event()

    def queued(self) -> None:
        """Call after a commit that queues jobs."""
        self._queues = None
        self._wake.set()

    def ended(self, job_ids: Iterable[str]) -> None:
        """Call after a commit that ends jobs. Whatever this server still runs for them stops."""
        for job_id in job_ids:
            self._drop(job_id)
            self.waiters.wake([job_id])

    async def finish(self) -> None:
        """Once dispatch has stopped: waits for every verdict to be written, then ends clients' waits."""
        while self._held:
            self._dropped.clear()
            await self._dropped.wait()
        self.waiters.close()

    def outlook(self, queue: Queue, caller: Caller) -> Outlook:
        """What to tell a client whose work is queued."""
        outlook = Outlook(0, self._trouble) if self._trouble else self._pool_outlook(queue, caller)
        return replace(outlook, reason=outlook.reason and _TRY_AGAIN.sub(".", outlook.reason))

    def _pool_outlook(self, queue: Queue, caller: Caller) -> Outlook:
        terms = Terms(queue.lane, cross_region=queue.only_region is None)
        try:
            return self._dispatcher.outlook(queue.model, replace(caller, region=queue.only_region), terms)
        except TaskError:
            return Outlook(0, f"No machine that serves {queue.model} is connected.")

    async def work(self) -> NoReturn:
        """Once cancelled, it writes the results that it has, and gives the other jobs back to the queue."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._follow_pool())
                while True:
                    await self._turn(group)
        finally:
            self.waiters.close()
            await self._give_back()

    async def _follow_pool(self) -> NoReturn:
        while True:
            await self._dispatcher.changed()
            self._wake.set()

    async def _turn(self, group: asyncio.TaskGroup) -> None:
        self._wake.clear()
        try:
            await self._round(group)
        except TaskError as error:
            if self._trouble is None:
                log.warning("Jobs wait, and their results are kept in memory. %s", error)
            self._trouble = str(error)
            await asyncio.sleep(self._lease / _TICKS_PER_LEASE)
            return
        self._trouble = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._next_tick - time.monotonic()):
                await self._wake.wait()

    async def _round(self, group: asyncio.TaskGroup) -> None:
        tick = time.monotonic() >= self._next_tick
        if tick:
            self._queues = None
            self._resting.clear()
            await self.waiters.catch_up()
        await self._served.record()
        callers, refused = await self._vet(await self._open_queues())
        done = [held for held in self._held.values() if held.task.done()]
        going = [held for held in self._held.values() if not held.task.done()]
        for held in going:
            held.run.stop_if_deadly()
        moved = [(held, worker) for held in going if (worker := held.worker)]
        verdicts = [held.verdict() for held in done]
        self._resting |= {verdict.claim.queue for verdict in verdicts if verdict.ending is None}
        rooms = self._rooms(callers, going)
        if not (tick or done or moved or rooms or refused):
            return
        renewing = [held.run.claim for held in going] if tick else []

        def transact(connection: Connection) -> tuple[set[str], set[str], list[Claim], bool]:
            now = time.time()
            for held, worker in moved:
                ledger.assign(connection, held.run.claim, *worker)
            lost = {claim.id for claim in renewing} - ledger.renew(connection, renewing, now + self._lease)
            ended = _settle(connection, verdicts, refused, now)
            reaped = tick and self._may_reap() and ledger.reap(connection, now)
            chosen = self._turns.choose(rooms, partial(ledger.peek, connection))
            return ended, lost, ledger.claim(connection, chosen, now, self._lease), reaped

        queues = self._queues
        ended, lost, claims, reaped = await self._db.write(transact)
        if tick:
            self._renewed_at = time.monotonic()
            self._next_tick = self._renewed_at + self._lease / _TICKS_PER_LEASE
        for held, (worker_id, _) in moved:
            held.recorded_worker = worker_id
        for job_id in lost | {held.run.claim.id for held in done}:
            self._drop(job_id)
        self.ended(ended)
        for claim in claims:
            self._start(group, claim, callers[claim.queue])
        if reaped:
            self.queued()
        elif queues is not None:
            taken = Counter(claim.queue.model for claim in claims)
            queues -= {*refused, *(queue for queue in rooms if taken[queue.model] < rooms[queue])}

    def _may_reap(self) -> bool:
        """After the database has been away, the other servers too get a while to renew their leases."""
        now = time.monotonic()
        if self._db.shared and now - self._renewed_at > self._lease / 2:
            self._reap_from = now + self._lease
        return now >= self._reap_from

    async def _open_queues(self) -> list[Queue]:
        """A set that `queued` discards meanwhile is not put back."""
        if (queues := self._queues) is None:
            self._queues = queues = set()
            queues.update(await self._db.read(ledger.open_queues))
            self._turns.keep(queues)
        return list(queues)

    async def _vet(self, queues: list[Queue]) -> tuple[dict[Queue, Caller], dict[Queue, Ending]]:
        """The queues whose keys may still run work, and the end of the others."""
        callers, refused = {}, {}
        for queue in queues:
            try:
                callers[queue] = (await self._meter.check(Caller(queue.key_id), None)).caller
            except TaskError as error:
                if error.failure.code not in ("forbidden", "budget_exceeded"):
                    raise
                refused[queue] = Ending.failed(error.failure.code, str(error))
        return callers, refused

    def _rooms(self, callers: dict[Queue, Caller], going: list[_Held]) -> dict[Queue, int]:
        if self._dispatcher.stopping:
            return {}
        # Dispatch may not have heard of these yet.
        starting = Counter(held.run.claim.queue.model for held in going if held.run.stream is None)
        rooms = {
            queue: min(self._pool_outlook(queue, caller).room - starting[queue.model], _MOST_AT_ONCE)
            for queue, caller in callers.items()
            if queue not in self._resting
        }
        return {queue: room for queue, room in rooms.items() if room > 0}

    def _start(self, group: asyncio.TaskGroup, claim: Claim, caller: Caller) -> None:
        self._drop(claim.id)  # an earlier run, whose lease another server has reaped
        run = Run(claim, caller, self._meter, self._dispatcher)
        task = group.create_task(run.perform(self.kinds[claim.type], self._wake.set, self._lease))
        task.add_done_callback(lambda _: self._wake.set())
        self._held[claim.id] = _Held(run, task)

    def _drop(self, job_id: str) -> None:
        if held := self._held.pop(job_id, None):
            held.task.cancel()
            self._dropped.set()

    async def _give_back(self) -> None:
        if verdicts := [held.verdict() for held in self._held.values()]:
            try:
                await self._db.write(lambda connection: _settle(connection, verdicts, {}, time.time()))
            except TaskError as error:
                log.warning("%d jobs will run again once their leases lapse. %s", len(verdicts), error)


def _settle(
    connection: Connection, verdicts: list[_Verdict], refused: dict[Queue, Ending], now: float
) -> set[str]:
    endings = []
    for claim, ending, worker, vanished in verdicts:
        if ending is None:
            ledger.release(connection, claim, vanished)
            continue
        if worker:
            ledger.assign(connection, claim, *worker)
        endings.append((ledger.held(claim), ending))
    for queue, ending in refused.items():
        endings.append((and_(jobs.c.queue == queue.id, jobs.c.status == "queued"), ending))
    return ledger.end(connection, endings, now)
