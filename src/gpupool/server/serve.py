"""Running a server: its database, keys, dispatch, routes and workers' links, on one listening socket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from gpupool.api import create_app
from gpupool.api.serving import serving
from gpupool.api.traffic import Traffic
from gpupool.config.datadir import DataDir
from gpupool.protocol.limits import Limits
from gpupool.protocol.timing import Timing
from gpupool.server.batches import Batches, batch_routes
from gpupool.server.batches.database_blobs import open_blobs
from gpupool.server.bus import Bus, LocalBus
from gpupool.server.console import Console
from gpupool.server.direct import direct_routes
from gpupool.server.dispatch import Dispatcher, pool_routes
from gpupool.server.enrolment import Enrolment, PackageDoor, door_routes, enrolment_routes
from gpupool.server.jobs import Jobs, job_routes
from gpupool.server.keys import Keys, Meter, key_routes
from gpupool.server.metrics import Metrics, metrics_routes
from gpupool.server.models import FolderDoor, Reconciler, Registry, model_routes
from gpupool.server.models.election import Election
from gpupool.server.routes import readiness_routes
from gpupool.server.sessions import session_routes
from gpupool.server.site import Site
from gpupool.server.store.database import open_database
from gpupool.server.store.place import FILES_FOLDER, default_url, note_database
from gpupool.transport.pieces import PIECE_BYTES


@dataclass(frozen=True)
class Server:
    site: Site
    admin_key: str
    dispatcher: Dispatcher
    enrolment: Enrolment
    keys: Keys
    jobs: Jobs
    registry: Registry
    traffic: Traffic
    console: Console

    async def drain(self, seconds: float) -> None:
        """Take no new task, and give running ones, and then uploads and downloads, that long in all."""
        self.traffic.closing = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.dispatcher.drain(seconds)
                await self.jobs.runner.finish()
                await self.traffic.finish()


@asynccontextmanager
async def serve(
    site: Site,
    data: DataDir,
    bus: Bus,
    timing: Timing,
    database_url: str | None = None,
    retention_days: float | None = None,
) -> AsyncIterator[Server]:
    """Serve while the block runs. Leaving ends every open stream with an error, so drain first."""
    limits, admin_key = Limits(), data.admin_key()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        db = await enter(open_database(database_url or default_url(data)))
        note_database(data, db.engine.url)
        dispatcher, keys, enrolment = Dispatcher(bus, timing), Keys(db, admin_key, bus), Enrolment(db, bus)
        meter = Meter(dispatcher, keys, db)
        jobs = Jobs(db, meter, dispatcher, limits, retention_days, timing)
        batches = Batches(jobs, await open_blobs(db, data.path / FILES_FOLDER))

        registry = Registry(db, bus)
        election = Election(db, bus, timing) if db.shared and not isinstance(bus, LocalBus) else None
        reconciler = Reconciler(registry, bus, timing, election.tenure if election else lambda: 0)

        metrics = Metrics(dispatcher, bus, jobs.backlog)
        traffic = Traffic(metrics.count_request)
        app = create_app(meter, limits, traffic=traffic)
        app.add_middleware(FolderDoor, registry=registry, enrolment=enrolment)
        app.add_middleware(PackageDoor, enrolment=enrolment)
        for router in (
            readiness_routes(dispatcher, bus),
            metrics_routes(metrics),
            pool_routes(dispatcher, enrolment.workers, jobs.backlog),
            door_routes(enrolment, bus, timing, lambda: dispatcher.stopping),
            enrolment_routes(enrolment, dispatcher.pool, site, limits),
            model_routes(registry, reconciler, dispatcher, limits),
            key_routes(keys, meter, db, limits),
            job_routes(jobs),
            batch_routes(batches),
            direct_routes(dispatcher, meter),
            session_routes(dispatcher, meter, limits),
        ):
            app.include_router(router)
        console = Console(db, admin_key, dispatcher.tally, bus)
        console.mount(app, dispatcher.pool, keys, jobs, batches)

        await enter(dispatcher.listening())
        if election:
            await enter(election.running())
        await enter(reconciler.running())
        await enter(keys.listening())
        await enter(enrolment.running())
        await enter(meter.running())
        await enter(console.running())
        tls = site.certificate
        await enter(
            serving(
                app,
                site.listener,
                ssl_context_factory=(lambda *_: tls.context) if tls else None,
                ws_max_size=PIECE_BYTES,
                ws_per_message_deflate=False,
                ws_ping_interval=None,  # a link watches for silence by itself
            )
        )
        await enter(jobs.running())
        await enter(batches.running())
        stack.callback(dispatcher.stop)
        yield Server(site, admin_key, dispatcher, enrolment, keys, jobs, registry, traffic, console)
