"""A real worker with scripted engines, whose server is down or is the test. Tasks go to its desk."""

import asyncio
import json
import os
import socket
import time
import uuid
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

import msgspec
import psutil
from msgspec import structs
from websockets.asyncio.server import serve

from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.protocol.events import Output, TaskError
from gpupool.protocol.frames import Assign, Status, ToServer
from gpupool.transport.dial import Remote, WebSocket
from gpupool.transport.link import Link, encode
from gpupool.transport.pieces import LinkError
from gpupool.worker.control import request
from gpupool.worker.uplink import Uplink
from gpupool.worker.worker import Worker
from tests.server.rig import MODEL, QUICK, SCRIPTED, stalled, until


class Answer:
    def __init__(self, task):
        self.task, self.events = task, []

    @property
    def tokens(self):
        outputs = [event.body for event in self.events if isinstance(event.body, Output)]
        return [token for output in outputs for delta in output.deltas for token in delta.tokens]

    @property
    def end(self):
        """The failure's code, "done", or None while it runs."""
        if self.events and self.events[-1].final:
            assert [event.index for event in self.events] == list(range(len(self.events)))
            return getattr(self.events[-1].body, "code", "done")
        return None

    async def ended(self):
        await until(lambda: self.end)
        return self.end


class Lender:
    def __init__(self, folder, worker, data):
        self.folder, self.worker, self.data, self.desk = folder, worker, data, worker.desk

    def add(self, name=MODEL, **keys):
        return self.worker.add({"model_id": name, "folder": str(self.folder)} | keys)

    async def load(self, name=MODEL, **keys):
        model = self.add(name, **keys)
        assert await model.loaded()
        return model

    def submit(self, task, **fields):
        answer = Answer(structs.replace(task, **fields))
        self.desk.submit(answer.task, answer.events.extend)
        return answer

    async def begin(self, model=MODEL, **fields):
        """A task in mid-answer, which stays there."""
        answer = self.submit(stalled(model=model), **fields)
        await until(lambda: len(answer.tokens) == 2)
        return answer

    def cancel(self, answer):
        self.desk.cancel(answer.task.id, answer.task.attempt)

    def refusal(self, task, **fields):
        try:
            self.submit(task, **fields)
        except TaskError as error:
            return error.failure
        return None

    async def ask(self, command):
        return await asyncio.to_thread(request, self.data, command)

    @property
    def states(self):
        return {each.model: each.state for each in self.worker.status().models}

    def journal(self, what):
        path = self.folder / "journal"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split()[1] for line in lines if line.startswith(f"{what} ")]

    @property
    def loads(self):
        """The keys of each engine that was started."""
        return [json.loads(bytes.fromhex(each)) for each in self.journal("keys")]

    @property
    def alive(self):
        """The engines and downloads that have not ended."""
        pids = map(int, self.journal("loading") + self.journal("fetching"))
        return [pid for pid in pids if psutil.pid_exists(pid)]


@asynccontextmanager
async def lender(folder, *, clock=time.time, timing=None, stop=None, **settings):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        uplink = Uplink(Remote(f"http://127.0.0.1:{deaf.getsockname()[1]}", direct=True), "token", 30)
        data, timing = DataDir(folder / "data"), replace(QUICK, **timing or {})
        worker = Worker(WorkerConfig(**settings), data, uplink, timing, SCRIPTED, clock)
        async with worker.running(stop):
            yield Lender(folder, worker, data)


class PoolLender(Lender):
    """`status` is the latest that came over the link."""

    status = link = None

    async def serve(self, connection):
        self.link = Link(WebSocket(connection), msgspec.msgpack.Decoder(ToServer), QUICK)
        with suppress(LinkError):
            await self.link.greet("server", "worker")
            await self.link.run(self.hear)

    def hear(self, frame):
        if isinstance(frame, Status):
            self.status = frame

    def send(self, frame):
        self.link.send(encode(frame))

    async def assign(self, *models):
        self.send(assign := Assign(uuid.uuid4().hex, models))
        await until(lambda: self.status.assign == assign.id)

    def kill(self, layers):
        pids = {keys["layers"]: pid for keys, pid in zip(self.loads, self.journal("loading"), strict=True)}
        psutil.Process(int(pids[layers])).kill()


@asynccontextmanager
async def pool_lender(folder, takes=True, **settings):
    """With `takes`, it takes the pool's models."""
    async with serve(lambda connection: it.serve(connection), "127.0.0.1", 0) as server:
        uplink = Uplink(Remote(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"), "token")
        data = DataDir(folder / "data")
        it = PoolLender(folder, Worker(WorkerConfig(**settings), data, uplink, QUICK, SCRIPTED), data)
        with patch.dict(os.environ, SCRIPTED_FOLDER=str(folder)):
            async with it.worker.running():
                if takes:
                    it.worker.serve_pool()
                await until(lambda: it.status and (it.status.capacity or not takes))
                yield it
