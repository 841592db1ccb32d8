"""Measure one server under hundreds of scripted workers, a thousand streams, and a long queue of jobs.

The server is a real `gpupool server`, with a model that the admin has added. The workers and the clients are
in this process. A cost is the server's processor time. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx2
import psutil
from recovery import PATIENCE, Program
from scale_client import Connection, connections
from scale_workers import SEATS, Fleet, fleet
from sqlalchemy import Connection as Transaction
from sqlalchemy import insert, select

from gpupool.client import AsyncClient
from gpupool.host.crowds import prepare_for_crowds
from gpupool.host.sockets import listen
from gpupool.protocol.limits import Limits, variable
from gpupool.server.jobs import ledger
from gpupool.server.jobs.tables import job_inputs, jobs
from gpupool.server.store.database import open_database, sqlite_url
from gpupool.server.store.place import DATABASE_FILE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its config and the headers of its weights are read
MOST_BYTES, LEAST_RELAYED, MOST_GROWTH = 2**30, 0.5, 1.5
HELD_SECONDS, HELD_PACE = 40, 8  # five times the silence after which a worker expires; tokens a second
WINDOW_SECONDS = 4.0
AT_ONCE, REQUESTS, JOBS = 16, 1000, 200  # the last two are of one round
_CHAT = "/v1/chat/completions"
_NO_LIMIT = 10**9


class Verdicts:
    def __init__(self) -> None:
        self.missed = False

    def show(self, what: str, figure: str, *, met: bool = True) -> None:
        self.missed |= not met
        print(f"  {what:<44}{figure}{'  missed' * (not met)}", flush=True)

    def compare(self, what: str, pairs: list[tuple[float, float]]) -> None:
        """The costs of each round, in seconds: the small case's and the large one's."""
        small, large = (1000 * median(each) for each in zip(*pairs, strict=True))
        ratios = [larger / smaller for smaller, larger in pairs]
        figure = f"{small:.2f} ms, {large:.2f} ms: {_spread(ratios)}"
        self.show(what, figure, met=median(ratios) <= MOST_GROWTH)


def _spread(ratios: list[float]) -> str:
    return f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


@dataclass(frozen=True)
class Target:
    """A server's process, and how to call it."""

    process: psutil.Process
    port: int
    key: str = ""

    def busy(self) -> float:
        return sum(self.process.cpu_times()[:2])


@dataclass(frozen=True)
class Pool:
    target: Target
    folder: Path
    admin: AsyncClient
    fleet: Fleet

    async def running(self) -> int:
        return sum(each.running.live + each.running.job for each in await self.admin.queue())

    async def queued(self) -> int:
        return sum(each.waiting.job for each in await self.admin.queue())

    async def idle(self) -> bool:
        return not await self.running()


class Flow(NamedTuple):
    rate: float  # tokens a second
    cost: float  # of a token


async def until(condition: Callable[[], Awaitable[object]]) -> None:
    async with asyncio.timeout(PATIENCE):
        while not await condition():  # noqa: ASYNC110 (it is another process's state)
            await asyncio.sleep(0.2)


@asynccontextmanager
async def pool(workers: int) -> AsyncIterator[Pool]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "server"
        server = Program(folder, ["server", "--port", "0"], {variable("max_queued_jobs"): str(_NO_LIMIT)})
        stack.callback(server.kill)
        await asyncio.to_thread(server.wait_for, server.data.url)
        url, key = str(server.data.url()), server.data.admin_key()
        admin = await stack.enter_async_context(AsyncClient(url, api_key=key))
        whole = await stack.enter_async_context(fleet(url, admin, workers))
        await admin.add_model(MODEL, alias="model")

        async def loaded() -> bool:
            return all(each.loaded_models for each in await admin.workers())

        await until(loaded)
        yield Pool(
            Target(psutil.Process(server.process.pid), httpx2.URL(url).port or 0, key), folder, admin, whole
        )


@contextmanager
def bare_route() -> Iterator[Target]:
    with listen("127.0.0.1", 0) as listener:
        command = [sys.executable, str(Path(__file__).with_name("scale_bare.py")), str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield Target(psutil.Process(process.pid), listener.getsockname()[1])
            finally:
                process.kill()


def chat(tokens: int, number: int) -> dict[str, object]:
    messages = [{"role": "user", "content": f"{number} " + "word " * 80}]
    return {"model": "model", "messages": messages, "max_tokens": tokens}


async def flow(target: Target, streams: int, seconds: float, once_open: Callable[[], object] = int) -> Flow:
    """Of endless streams, timed once all have begun."""

    async def all_begun() -> bool:
        return all(each.tokens for each in clients)

    async with connections(target.port, target.key, streams) as clients, asyncio.TaskGroup() as group:
        posts = [each.post(_CHAT, chat(10**6, n) | {"stream": True}) for n, each in enumerate(clients)]
        tasks = [*map(group.create_task, posts)]
        await until(all_begun)
        once_open()
        await asyncio.sleep(1)
        tokens, busy, began = sum(each.tokens for each in clients), target.busy(), time.perf_counter()
        await asyncio.sleep(seconds)
        tokens = sum(each.tokens for each in clients) - tokens
        for task in tasks:
            task.cancel()
        return Flow(tokens / (time.perf_counter() - began), (target.busy() - busy) / tokens)


async def relayed(it: Pool, step_seconds: float, seconds: float) -> Flow:
    def set_pace() -> None:
        it.fleet.step_seconds = step_seconds

    it.fleet.step_seconds = 1.0
    try:
        return await flow(it.target, SEATS * len(it.fleet.workers), seconds, set_pace)
    finally:
        it.fleet.step_seconds = 0.01
        await until(it.idle)


async def measure_streams(verdicts: Verdicts, workers: int, rounds: int) -> None:
    streams = SEATS * workers
    print(f"{workers} workers and {streams} streams")
    async with pool(workers) as it, asyncio.TaskGroup() as group:
        sizes = [it.target.process.memory_info().rss]

        async def watch_memory() -> None:
            while True:
                await asyncio.sleep(0.1)
                sizes.append(it.target.process.memory_info().rss)

        watching, busy = group.create_task(watch_memory()), it.target.busy()
        await asyncio.sleep(10)
        verdicts.show("no streams", f"{(it.target.busy() - busy) / 10:.0%} of a core, {sizes[-1] >> 20} MiB")
        held = await relayed(it, 1 / HELD_PACE, HELD_SECONDS)
        figure = f"{held.rate:.0f} tokens/s, {held.rate * held.cost:.0%} of a core, {max(sizes) >> 20} MiB"
        verdicts.show(f"each at {HELD_PACE} tokens/s, for {HELD_SECONDS} s", figure)
        with bare_route() as bare:
            pairs = [
                (await flow(bare, streams, WINDOW_SECONDS), await relayed(it, 0, WINDOW_SECONDS))
                for _ in range(rounds)
            ]
        watching.cancel()
        for name, flows in zip(("a bare route", "gpupool"), zip(*pairs, strict=True), strict=True):
            rate, cost = map(median, zip(*flows, strict=True))
            verdicts.show(f"flat out, {name}", f"{rate:.0f} tokens/s, {1e6 * cost:.1f} µs a token")
        shares = [ours.rate / theirs.rate for theirs, ours in pairs]
        verdicts.show(
            "gpupool's rate over the bare route's", _spread(shares), met=median(shares) >= LEAST_RELAYED
        )
        verdicts.show("false expiries", str(it.fleet.expiries), met=not it.fleet.expiries)
        verdicts.show("most memory", f"{max(sizes) >> 20} MiB", met=max(sizes) < MOST_BYTES)


async def cost_of(target: Target, path: str, body: Callable[[int], object], count: int) -> float:
    async def call(client: Connection) -> None:
        for number in numbers:
            await client.post(path, body(number))

    numbers = iter(range(count))
    async with connections(target.port, target.key, AT_ONCE) as clients:
        busy = target.busy()
        await asyncio.gather(*map(call, clients))
        return (target.busy() - busy) / count


def job(number: int) -> object:
    return {"type": "llm", "params": chat(1, number)}


async def measure_requests(verdicts: Verdicts, workers: int, rounds: int) -> None:
    print(f"The cost of one with {workers // 10} workers, and with {workers}")
    async with pool(workers // 10) as small, pool(workers) as large:
        kinds: list[tuple[str, str, Callable[[int], object], int]] = [
            ("a streamed chat of one token", _CHAT, lambda n: chat(1, n) | {"stream": True}, REQUESTS),
            ("a job, submitted and awaited", "/api/v1/jobs/sync", job, JOBS),
        ]
        for what, *call in kinds:
            pairs = [
                (await cost_of(small.target, *call), await cost_of(large.target, *call))  # type: ignore[arg-type]
                for _ in range(1 + rounds)
            ]
            verdicts.compare(what, pairs[1:])


async def fill_queue(it: Pool, size: int) -> None:
    """With copies of one submitted job: submitting them all would take minutes."""

    def copy(connection: Transaction) -> None:
        first = connection.execute(select(jobs).filter_by(status="queued").limit(1)).one()._asdict()
        packed = connection.scalar(select(job_inputs.c.input).filter_by(id=first["id"]))
        del first["seq"]
        ids = [f"{first['id']}-{number}" for number in range(size - 1)]
        connection.execute(insert(jobs), [first | {"id": each} for each in ids])
        connection.execute(insert(job_inputs), [{"id": each, "input": packed} for each in ids])
        [queue], limits = ledger.open_queues(connection), Limits(max_queued_jobs=_NO_LIMIT)
        ledger.count_in(connection, queue, len(ids), len(ids) * first["input_bytes"], limits)

    it.fleet.lend(paused=True)
    await asyncio.sleep(1)
    await cost_of(it.target, "/api/v1/jobs", job, 1)
    async with open_database(sqlite_url(it.folder / DATABASE_FILE)) as database:
        await database.write(copy)


async def job_costs(it: Pool) -> tuple[float, float]:
    """Of accepting one at the queue's end, and of running one from its head. The queue keeps its length."""

    async def shorter() -> bool:
        return await it.queued() <= before - JOBS

    accepting = await cost_of(it.target, "/api/v1/jobs", job, JOBS)
    before, busy = await it.queued(), it.target.busy()
    it.fleet.lend(paused=False)
    await until(shorter)
    it.fleet.lend(paused=True)
    await asyncio.sleep(0.5)
    await until(it.idle)
    done = before - await it.queued()
    running = (it.target.busy() - busy) / done
    await cost_of(it.target, "/api/v1/jobs", job, max(done - JOBS, 1))
    return accepting, running


async def measure_jobs(verdicts: Verdicts, queued: int, rounds: int) -> None:
    print(f"The cost of one job with {queued // 10} queued, and with {queued}")
    async with pool(50) as short, pool(50) as long:
        await fill_queue(short, queued // 10)
        await fill_queue(long, queued)
        pairs = [(await job_costs(short), await job_costs(long)) for _ in range(1 + rounds)][1:]
        verdicts.compare("accepting it", [(few[0], many[0]) for few, many in pairs])
        verdicts.compare("running it", [(few[1], many[1]) for few, many in pairs])
        verdicts.compare("both", [(sum(few), sum(many)) for few, many in pairs])


def main() -> None:
    parts = {"streams": measure_streams, "requests": measure_requests, "jobs": measure_jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--workers", type=int, default=500)
    parser.add_argument("--queued", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    args, verdicts = parser.parse_args(), Verdicts()
    prepare_for_crowds()
    for name in args.parts:
        asyncio.run(parts[name](verdicts, args.queued if name == "jobs" else args.workers, args.rounds))
    sys.exit(verdicts.missed)


if __name__ == "__main__":
    main()
