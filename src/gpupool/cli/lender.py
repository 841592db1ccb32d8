"""Running a worker from the command line: joining a pool, and then lending the machine to it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from gpupool.cli.first_models import fill_empty_pool, load_first_models, model_rows, waiting_rows
from gpupool.cli.lifetime import first_of, meanwhile, run_until_stopped, say
from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.host.logs import LogFormat, log_to_stderr
from gpupool.protocol.enrolment import InviteToken
from gpupool.protocol.timing import Timing
from gpupool.worker.membership import accept_invite, member_settings, membership
from gpupool.worker.uplink import Uplink
from gpupool.worker.worker import ENGINE_PROGRAM, Worker


def run_worker(
    file: Path | None, server: str | None, join: str | None, model: str | None, data: DataDir
) -> None:
    """Lend until Ctrl-C, SIGTERM, `gpupool leave` or revocation."""

    def settings() -> WorkerConfig:
        config = member_settings(file, data, model, server)
        start_logging(config)
        return config

    async def main(stop: asyncio.Event, _: asyncio.Event) -> None:
        config = settings()
        if invite:
            await first_of(accept_invite(invite, config, data), stop.wait())
            if stop.is_set():
                return
            config = settings()
        await _lend(config, data, stop)

    invite = None if join is None else InviteToken.parse(join)
    with data.claim("worker"):
        run_until_stopped(main)


async def _lend(config: WorkerConfig, data: DataDir, stop: asyncio.Event) -> None:
    member = membership(config, data)
    uplink = Uplink(member.remote, member.token, config.poll_interval)

    async def start() -> None:
        models = await load_first_models(worker, config, chat=False)
        if worker.pool.open and not worker.status().lending.reason:
            await worker.measured()
        await uplink.linked.wait()
        rows = [
            f"Worker:  {config.name} ({member.worker_id})",
            f"Server:  {member.remote}",
            *model_rows(models),
            *["Models:  those that the pool's admin adds, with `gpupool model add`"] * worker.pool.open,
            *waiting_rows(worker),
        ]
        say("\n".join(["", "The worker is ready. Ctrl-C stops it.", "", *rows, ""]))
        await fill_empty_pool(worker, config)

    async with lending(config, data, member.worker_id, uplink, Timing(), stop) as worker, meanwhile(start()):
        await stop.wait()


@asynccontextmanager
async def lending(
    config: WorkerConfig, data: DataDir, worker_id: str, uplink: Uplink, timing: Timing, stop: asyncio.Event
) -> AsyncIterator[Worker]:
    """A running worker that has no models yet."""
    worker = Worker(config, data, uplink, timing, ENGINE_PROGRAM)
    async with AsyncExitStack() as stack:
        if config.direct.enabled:
            from gpupool.worker.direct import serve_direct  # FastAPI would be a third of the start

            await stack.enter_async_context(serve_direct(worker, config, worker_id, timing))
        await stack.enter_async_context(worker.running(stop))
        yield worker


def start_logging(config: WorkerConfig, form: LogFormat | None = None) -> None:
    log_to_stderr(logging.getLevelNamesMapping()[config.log_level.upper()], form or config.log_format)
