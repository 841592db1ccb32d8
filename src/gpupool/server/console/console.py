"""Puts the console's parts together, and onto the server's application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from gpupool.server.batches import Batches
from gpupool.server.bus import Bus
from gpupool.server.console.door import ConsoleDoor
from gpupool.server.console.files import file_routes
from gpupool.server.console.passes import Passes
from gpupool.server.console.routes import console_routes
from gpupool.server.console.sampler import Sampler
from gpupool.server.console.work import work_routes
from gpupool.server.dispatch.pool import Pool
from gpupool.server.dispatch.tally import Tally
from gpupool.server.jobs import Jobs
from gpupool.server.keys import Keys
from gpupool.server.store.database import Database


class Console:
    def __init__(self, db: Database, admin_key: str, tally: Tally, bus: Bus) -> None:
        self._passes = Passes(db, admin_key)
        self._admin_key = admin_key
        self._sampler = Sampler(tally, bus)

    def mount(self, app: FastAPI, pool: Pool, keys: Keys, jobs: Jobs, batches: Batches) -> None:
        app.add_middleware(ConsoleDoor, passes=self._passes, admin_key=self._admin_key)
        app.include_router(console_routes(pool, self._sampler))
        app.include_router(work_routes(keys, jobs, batches))
        app.include_router(file_routes())

    def link(self, url: str) -> str:
        """It signs one browser in. A browser sends no fragment, so no proxy's log holds it."""
        return f"{url}/#link={self._passes.issue('link')}"

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._passes.refresh()
        async with self._sampler.running():
            yield
