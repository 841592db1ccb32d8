"""Strikes a cluster with a schedule of faults while clients use it, and keeps the history."""

import asyncio
from contextlib import asynccontextmanager

import httpx2

from gpupool.protocol.timing import Timing
from tests.faults.clients import Clients
from tests.faults.cluster import eventually
from tests.faults.history import Census, Fault, History, Model
from tests.faults.schedule import STAGES_NEEDED, TIMING

PATIENCE = 90  # seconds for a stream or a job to end, for the pool to mend, and for leftovers to go
_RUN_UP = 0.5  # seconds of work before each round


class Storm:
    def __init__(self, cluster, http, seed, say):
        cast = cluster.cast
        models = {"whole": Model(list(cast.workers), 1), "split": Model(list(cast.stages), STAGES_NEEDED)}
        self.history = History(
            seed=seed, deadline=Timing().resume_wait, grace=2 * TIMING["silence"], models=models
        )
        self.clients = Clients(
            http, {name: cluster.url(name) for name in cast.replicas}, self.history, PATIENCE
        )
        self.cluster, self.say = cluster, say

    async def bout(self, rounds):
        """The pool mends after each round. At the end the clients rest, and what remains is counted.

        False if the pool did not mend, so that the run cannot go on.
        """
        clients, history, mended = self.clients, self.history, True
        async with asyncio.TaskGroup() as group:
            group.create_task(clients.keep_busy())
            for blows in rounds:
                await asyncio.sleep(_RUN_UP)
                await asyncio.gather(*map(self._strike, blows))
                if not (mended := await eventually(self.cluster.is_whole, PATIENCE)):
                    history.breakdowns.append(f"The pool had not mended by {clients.now():.1f} s")
                    break
            await asyncio.sleep(_RUN_UP)
            clients.resting = True
        history.breakdowns += self.cluster.breakdowns()
        if mended:
            await self._take_census()
        return mended

    async def end(self):
        left = await self.cluster.stop(self.clients.patience)
        self.history.censuses.append(Census(at=self.clients.now(), processes=left))

    async def _strike(self, blow):
        await asyncio.sleep(blow.delay)
        start, away = self.clients.now(), self.cluster.cut_off(blow)
        self.say(f"{start:6.1f} s  {blow.action} {blow.part} ({blow.target}) for {blow.seconds:.1f} s")
        await self.cluster.suffer(blow)
        self.history.faults.append(Fault(*blow[:3], start, self.clients.now(), away))

    async def _take_census(self):
        left = {}

        async def clean():
            left.update(await self.cluster.leftovers())
            return not any(left.values())

        await eventually(clean, self.clients.patience)
        assert left, "The replicas did not answer"
        self.history.censuses.append(
            Census(at=self.clients.now(), jobs=await self.clients.review_jobs(), **left)
        )


@asynccontextmanager
async def storm(cluster, seed, say=print):
    options = {
        "headers": {"Authorization": f"Bearer {cluster.key}"},
        "trust_env": False,
        "timeout": PATIENCE + 1,
    }
    # A kept connection to a replica that has since restarted would fail with no fault in progress.
    async with httpx2.AsyncClient(**options, limits=httpx2.Limits(max_keepalive_connections=0)) as http:
        whole = Storm(cluster, http, seed, say)
        await whole.clients.learn_answers()
        yield whole
