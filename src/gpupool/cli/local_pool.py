"""A server and one worker in one process, joined by the real link."""

import asyncio
from contextlib import AsyncExitStack

from gpupool.cli.first_models import chooses_model, load_first_models, model_rows, waiting_rows
from gpupool.cli.hosting import Hosting, drain, hosted, welcome
from gpupool.cli.lender import lending, start_logging
from gpupool.cli.lifetime import first_of, meanwhile, run_until_stopped, say
from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.host.logs import LogFormat
from gpupool.protocol.task_types import serves
from gpupool.protocol.timing import Timing
from gpupool.server.serve import Server
from gpupool.transport.dial import Remote
from gpupool.worker.uplink import Uplink
from gpupool.worker.worker import Worker

_WORKER_ID = "local"


def run_local_pool(
    config: WorkerConfig, hosting: Hosting, data: DataDir, drain_seconds: float, log_format: LogFormat | None
) -> None:
    """Serve until Ctrl-C or SIGTERM."""

    async def start(server: Server, worker: Worker) -> None:
        if chooses_model(config) and (rows := waiting_rows(worker)):
            say(welcome(server, rows))  # the choice may be hours away, and other workers can join meanwhile
        models = await load_first_models(worker, config)
        while not any(
            each.status.models == worker.status().models for each in server.dispatcher.pool.workers
        ):
            await server.dispatcher.changed()
        chat = next((model.name for model in models if serves(model.kind, "llm")), None)
        say(welcome(server, [*model_rows(models), *waiting_rows(worker)], chat))

    async def main(stop: asyncio.Event, hurry: asyncio.Event) -> None:
        timing = Timing()
        async with hosted(hosting, data, timing) as server, AsyncExitStack() as stack:
            stack.enter_context(data.claim("worker"))
            remote = Remote(server.site.url, server.site.pin, direct=True)
            uplink = Uplink(remote, server.enrolment.trust(_WORKER_ID), config.poll_interval)
            dismissed = asyncio.Event()  # not `stop`, since the worker has to outlast the draining
            async with lending(config, data, _WORKER_ID, uplink, timing, dismissed) as worker:
                try:
                    async with meanwhile(start(server, worker)):
                        await first_of(stop.wait(), dismissed.wait())
                    await drain(server, drain_seconds, hurry)
                finally:
                    server.dispatcher.stop()  # before the worker goes, so that clients hear the real reason

    start_logging(config, log_format)
    run_until_stopped(main)
