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
from gpupool.host.sockets import listen
from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import GenerateTask, TextPrompt
from gpupool.protocol.timing import Timing
from gpupool.server.bus import LocalBus
from gpupool.server.credentials import Credentials
from gpupool.server.serve import serve
from gpupool.worker.worker import Uplink, Worker

KEY = "the-admin-key"
MODEL = "Org/Model"
SCRIPTED = (sys.executable, str(Path(__file__).parents[1] / "worker" / "scripted_engine.py"))
QUICK = Timing(beat=0.02)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 (the conditions are in other processes' files)
            await asyncio.sleep(0.01)


def task(model=MODEL, **script):
    return GenerateTask(uuid.uuid4().hex, model, (TextPrompt(json.dumps(script)),))


def stalled(at=2):
    """A task that gives `at` tokens, and then nothing until it is cancelled."""
    return task(tokens=at + 9, fault="stall", at=at)


class LossyBus(LocalBus):
    def __init__(self):
        super().__init__()
        self.drops = lambda message: False
        self.published = []
        self.dropped = []

    def publish(self, subject, message):
        self.published.append(message)
        if self.drops(message):
            self.dropped.append(message)
        else:
            super().publish(subject, message)

    def frames(self, kind):
        return [each.frame for each in self.published if isinstance(getattr(each, "frame", None), kind)]

    def drop_frames(self, count, matches):
        """Drop the next `count` messages whose frames match."""
        goal = len(self.dropped) + count
        self.drops = lambda each: len(self.dropped) < goal and hasattr(each, "frame") and matches(each.frame)


class Rig:
    def __init__(self, folder, timing, stack):
        self.folder, self.timing, self.stack = folder, timing, stack
        self.bus = LossyBus()
        self.credentials = Credentials(KEY)

    def make_worker(self, name="one", url=None):
        uplink = Uplink(url or self.url, self.credentials.enrol(name), True, 0.02, 30)
        return Worker(name, "here", uplink, self.timing, SCRIPTED)

    def keys(self, **keys):
        return {"model_id": MODEL, "folder": str(self.folder), "max_batch": 8} | keys

    async def add_worker(self, name="one", *, url=None, wait=True, **keys):
        worker = self.make_worker(name, url)
        await self.stack.enter_async_context(worker.running())
        model = worker.add(self.keys(**keys))
        await until(lambda: self.offers(name))
        if wait:
            await model.loaded()
            await until(lambda: self.offers(name)[0].ready)
        return model

    def offers(self, name):
        return [offer for offer in self.dispatcher.pool.offers() if offer.worker.worker == name]

    def run(self, task):
        return self.dispatcher.run(task, Caller("admin"))

    async def outcome(self, task):
        """The tokens that arrived, and the failure that ended them, if one did."""
        tokens = []
        try:
            async with self.run(task) as stream:
                async for output in stream:
                    tokens += [token for delta in output.deltas for token in delta.tokens]
        except TaskError as error:
            return tokens, error.failure
        return tokens, None

    def journal(self, what):
        path = self.folder / "journal"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split()[1] for line in lines if line.startswith(f"{what} ")]

    async def begin(self, task):
        """Start a task, and give its future outcome once the engine has it."""
        outcome = asyncio.create_task(self.outcome(task))
        await until(lambda: task.id in self.journal("submitted"))
        return outcome


@asynccontextmanager
async def server(folder, **timing):
    async with AsyncExitStack() as stack:
        rig = Rig(folder, replace(QUICK, **timing), stack)
        listener = stack.enter_context(listen("127.0.0.1", 0))
        rig.port = listener.getsockname()[1]
        rig.url = f"http://127.0.0.1:{rig.port}"
        rig.dispatcher = await stack.enter_async_context(
            serve(listener, rig.credentials, rig.bus, rig.timing)
        )
        headers = {"Authorization": f"Bearer {KEY}"}
        client = httpx2.AsyncClient(base_url=rig.url, headers=headers, trust_env=False, timeout=60)
        rig.http = await stack.enter_async_context(client)
        yield rig


@asynccontextmanager
async def pool(folder, **timing):
    """A server, and one worker whose model is ready."""
    async with server(folder, **timing) as rig:
        await rig.add_worker()
        yield rig
