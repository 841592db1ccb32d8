"""A real server and real workers in the test's event loop, with scripted engines and a bus that can drop."""

import asyncio
import json
import sys
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

import httpx2

from gpupool.api.service import Caller
from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import GenerateTask, TextPrompt
from gpupool.protocol.timing import Timing
from gpupool.server.bus import LocalBus
from gpupool.server.nats import open_nats
from gpupool.server.pool_secrets import shared_secrets
from gpupool.server.serve import serve
from gpupool.server.site import open_site
from gpupool.server.terms import LIVE
from gpupool.transport.dial import Remote
from gpupool.worker.uplink import Uplink
from gpupool.worker.worker import Worker

ADMIN = Caller("admin")
MODEL = "Org/Model"
SCRIPTED = (sys.executable, str(Path(__file__).parents[1] / "worker" / "scripted_engine.py"))
QUICK = Timing(beat=0.02)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 (the conditions are in other processes' files)
            await asyncio.sleep(0.01)


def task(model=MODEL, **script):
    return GenerateTask(uuid.uuid4().hex, model, (TextPrompt(json.dumps(script)),))


def stalled(at=2, **script):
    """A task that gives `at` tokens, and then nothing until it is cancelled."""
    return task(tokens=at + 9, fault="stall", at=at, **script)


class LossyBus:
    """It publishes on `sender` and listens on `receiver`. By default both are one local bus."""

    def __init__(self, sender=None, receiver=None):
        self.sender = sender or LocalBus()
        self.subscribe = (receiver or self.sender).subscribe
        self.drops = lambda message: False
        self.published = []
        self.dropped = []

    @property
    def connected(self):
        return self.sender.connected

    def publish(self, subject, message):
        self.published.append(message)
        if self.drops(message):
            self.dropped.append(message)
        else:
            self.sender.publish(subject, message)

    def frames(self, kind):
        return [each.frame for each in self.published if isinstance(getattr(each, "frame", None), kind)]

    def drop_frames(self, count, matches):
        """Drop the next `count` messages whose frames match."""
        goal = len(self.dropped) + count
        self.drops = lambda each: len(self.dropped) < goal and hasattr(each, "frame") and matches(each.frame)


class Rig:
    """`server` is what `serve` gave, `key` is the admin's, and `workers` holds each worker by name."""

    def __init__(self, folder, timing, stack, bus=None):
        self.folder, self.timing, self.stack = folder, timing, stack
        self.bus = bus or LossyBus()
        self.workers = {}

    def data(self, name):
        return DataDir(self.folder / f"data-{name}")

    def make_worker(self, name="one", url=None, *, guest=False, **settings):
        uplink = Uplink(Remote(url or self.url), self.server.enrolment.trust(name, guest), first_retry=0.02)
        config = WorkerConfig(**{"name": name, "region": "here"} | settings)
        self.workers[name] = Worker(config, self.data(name), uplink, self.timing, SCRIPTED)
        return self.workers[name]

    def keys(self, **keys):
        return {"model_id": MODEL, "folder": str(self.folder), "max_batch": 8} | keys

    async def add_worker(self, name="one", *, url=None, wait=True, guest=False, settings=None, **keys):
        """`settings` are the worker's, and `keys` its engine's. Gives the model."""
        worker = self.make_worker(name, url, guest=guest, **settings or {})
        await self.stack.enter_async_context(worker.running())
        model = worker.add(self.keys(name=name, **keys))
        await until(lambda: self.offers(name))
        if wait:
            await model.loaded()
            await until(lambda: self.offers(name)[0].ready)
        return model

    def offers(self, name):
        return [offer for offer in self.dispatcher.pool.offers() if offer.worker.worker == name]

    def run(self, task, caller=ADMIN, terms=LIVE):
        return self.dispatcher.run(task, caller, terms)

    async def outcome(self, task, caller=ADMIN, terms=LIVE):
        """The tokens that arrived, and the failure that ended them, if one did."""
        tokens = []
        try:
            async with self.run(task, caller, terms) as stream:
                async for output in stream:
                    tokens += [token for delta in output.deltas for token in delta.tokens]
        except TaskError as error:
            return tokens, error.failure
        return tokens, None

    def journal(self, what):
        path = self.folder / "journal"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split()[1] for line in lines if line.startswith(f"{what} ")]

    async def begin(self, task, caller=ADMIN, terms=LIVE):
        """Start a task, and give its future outcome once the engine has it."""
        outcome = asyncio.create_task(self.outcome(task, caller, terms))
        await until(lambda: task.id in self.journal("submitted"))
        return outcome


@asynccontextmanager
async def server(folder, *, bus=None, database_url=None, data=None, **timing):
    async with AsyncExitStack() as stack:
        rig = Rig(folder, replace(QUICK, **timing), stack, bus)
        data = data or DataDir(folder / "server")
        site = stack.enter_context(open_site(data))
        rig.url, rig.port = site.url, site.listener.getsockname()[1]
        rig.server = await stack.enter_async_context(serve(site, data, rig.bus, rig.timing, database_url))
        rig.dispatcher, rig.key = rig.server.dispatcher, rig.server.admin_key
        headers = {"Authorization": f"Bearer {rig.key}"}
        client = httpx2.AsyncClient(base_url=rig.url, headers=headers, trust_env=False, timeout=60)
        rig.http = await stack.enter_async_context(client)
        yield rig


@asynccontextmanager
async def pool(folder, **timing):
    """A server, and one worker whose model is ready."""
    async with server(folder, **timing) as rig:
        await rig.add_worker()
        yield rig


@asynccontextmanager
async def replica(folder, name, database_url, nats, **timing):
    """One of several servers. Their engines share a journal, and each has a data folder of its own."""
    data = DataDir(folder / f"server-{name}")
    shared = await shared_secrets(database_url, data, None, None)
    async with (
        open_nats(nats.url, shared.bus_key, replace(QUICK, **timing)) as bus,
        server(folder, bus=LossyBus(bus), database_url=database_url, data=data, **timing) as rig,
    ):
        rig.database_url = database_url
        yield rig


@asynccontextmanager
async def replicas(folder, postgres, nats, url=None, **timing):
    """Two, by default on a new database, where the first leads."""
    url, timing = url or postgres.new_database(), {"beat": 0.05} | timing
    async with replica(folder, "a", url, nats, **timing) as a, replica(folder, "b", url, nats, **timing) as b:
        yield a, b
