"""A server with real keys, metering and database, over a dispatcher that gives exact tokens on cue."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import pytest

from gpupool.api import create_app
from gpupool.api.service import ModelCard
from gpupool.protocol.events import Accepted, Delta, Output
from gpupool.protocol.frames import ModelStatus, Status
from gpupool.protocol.limits import Limits
from gpupool.protocol.timing import Timing
from gpupool.server.bus import Catalogue, LocalBus, Presence
from gpupool.server.keys import Keys, Meter, key_routes
from gpupool.server.store.database import open_database, sqlite_url
from tests.api.scripted import play, serve

ADMIN_KEY = "the-admin-key"
MODELS = (ModelStatus("Org/Small", "quick", "ready"), ModelStatus("Org/Large", "smart", "ready"))
NEVER = 3600.0  # an interval: usage is then written only for a report, or at the end


class CuedStream:
    """A prompt is five tokens. A step that is a worker's id is a token from it; see `play` for the rest."""

    route, recoveries = ("desk",), 0

    def __init__(self, task, steps):
        self.accepted = Accepted(((0,) * 5,) * len(task.prompts), task.sampling, "print")
        self.prompt_tokens = 5 * len(task.prompts)
        self.model = next(m.alias for m in MODELS if task.model.casefold() in map(str.casefold, m.names))
        self.shares, self.stages = Counter(), {}
        self._steps = steps
        self._move("w1")

    def _move(self, worker):
        self.worker = Presence(worker, "link", 0, Status(f"name of {worker}", "here", MODELS))

    async def __aiter__(self):
        async for worker in play(self._steps):
            self._move(worker)
            self.shares[worker] += 1
            yield Output((Delta(0, (1,), "word "),))
        yield Output((Delta(0, finish="stop"),), last=True)


class CuedDispatcher:
    timing = Timing()

    def __init__(self):
        self.admission = ()
        self.script = ["w1"] * 3
        self.runs = []
        self.open = 0
        offers = [SimpleNamespace(model=model) for model in MODELS]
        self.pool = SimpleNamespace(sorts=SimpleNamespace(samples=lambda: offers), catalogue=Catalogue(()))

    async def models(self, caller):
        return [ModelCard(name, 0, 99) for model in MODELS for name in model.names]

    @asynccontextmanager
    async def run(self, task, caller, terms):
        self.runs.append((task, caller))
        self.open += 1
        try:
            async for _ in play(self.admission):
                pass
            yield CuedStream(task, self.script)
        finally:
            self.open -= 1


class Server(SimpleNamespace):
    async def make_key(self, **limits):
        response = await self.admin.post("/api/v1/keys", json=limits)
        assert response.status_code == 200, response.text
        return SimpleNamespace(**response.json())

    def request(self, key, headers=None, **fields):
        body = {"model": "Org/Small", "prompt": "Once"} | fields
        headers = {"Authorization": f"Bearer {key.key}"} | (headers or {})
        return self.admin.build_request("POST", "/v1/completions", json=body, headers=headers)

    async def ask(self, key, headers=None, **fields):
        return await self.admin.send(self.request(key, headers, **fields))

    async def usage(self, **query):
        response = await self.admin.get("/api/v1/usage", params=query)
        assert response.status_code == 200, response.text
        return response.json()

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():  # noqa: ASYNC110 (the code under test has no event to offer)
                await asyncio.sleep(0.002)


@pytest.fixture
def kind():
    """Of the database. A test that is to run on both takes it as a parameter."""
    return "sqlite"


@pytest.fixture
def start(tmp_path, kind, request):
    """Each call starts a server on the test's one database."""
    file = tmp_path / "pool.db"
    database = sqlite_url(file) if kind == "sqlite" else request.getfixturevalue("postgres").new_database()

    @asynccontextmanager
    async def start(interval=NEVER, patience=60):
        async with open_database(database, patience) as db:
            dispatcher, keys = CuedDispatcher(), Keys(db, ADMIN_KEY, LocalBus())
            meter = Meter(dispatcher, keys, db, interval)
            app = create_app(meter)
            app.include_router(key_routes(keys, meter, db, Limits()))
            headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
            async with (
                meter.running(),
                serve(app) as url,
                httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=60) as admin,
            ):
                parts = {"file": file, "db": db, "dispatcher": dispatcher, "keys": keys, "meter": meter}
                yield Server(url=url, admin=admin, admin_key=SimpleNamespace(key=ADMIN_KEY), **parts)

    return start


@pytest.fixture
async def server(start):
    """In a task of its own, since pytest sets a fixture up and tears it down in different ones."""
    started, done = asyncio.Future(), asyncio.Event()

    async def run():
        async with start() as server:
            started.set_result(server)
            await done.wait()

    running = asyncio.create_task(run())
    await asyncio.wait([started, running], return_when=asyncio.FIRST_COMPLETED)
    yield started.result() if started.done() else running.result()
    done.set()
    await running
