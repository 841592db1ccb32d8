"""A `TaskService` that plays a script, and a real server on loopback to put it behind."""

import asyncio
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
import uvicorn

from gpupool.api.service import Caller, ModelCard
from gpupool.protocol.events import Accepted, Delta, Output
from gpupool.protocol.tasks import Sampling, Task, TokenPrompt

KEY = "sk-right"
MODEL = "Acme/Tiny-Chat"
PROMPT_TOKENS = 5  # of any prompt that is not token ids
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
COMPLETION = {"model": MODEL, "prompt": "Once"}


def output(*deltas, last=False):
    return Output(deltas, last)


HELLO = (output(Delta(0, (1,), "Hel")), output(Delta(0, (2,), "lo", finish="stop", cached=2), last=True))


async def play(steps):
    """A step is an output to yield, an exception to raise, an event to wait for or a function to call."""
    for step in steps:
        if isinstance(step, Exception):
            raise step
        if isinstance(step, asyncio.Event):
            await step.wait()
        elif callable(step):
            step()
        else:
            yield step


@dataclass
class ScriptedStream:
    service: "ScriptedService"
    accepted: Accepted

    @property
    def route(self):
        return self.service.route

    @property
    def recoveries(self):
        return self.service.recoveries

    def __aiter__(self):
        return play(self.service.script)


class ScriptedService:
    def __init__(self):
        self.admission = ()  # the steps before `Accepted`
        self.script = HELLO
        self.route = ("desk",)
        self.recoveries = 0
        self.tasks = []
        self.left = asyncio.Event()

    async def authenticate(self, credential):
        return Caller("key-1") if credential == KEY else None

    async def models(self, caller):
        return [ModelCard(MODEL, 1_700_000_000, 8192)]

    @asynccontextmanager
    async def run(self, task, caller):
        self.tasks.append(msgspec.msgpack.decode(msgspec.msgpack.encode(task), type=Task))
        given = getattr(task, "prompts", ())
        prompts = tuple(p.ids if isinstance(p, TokenPrompt) else (0,) * PROMPT_TOKENS for p in given)
        try:
            async for _ in play(self.admission):
                pass
            yield ScriptedStream(self, Accepted(prompts, getattr(task, "sampling", Sampling()), "fp-1"))
        finally:
            await asyncio.sleep(0.001)  # a real service awaits as it cleans up, and must be let finish
            self.left.set()


@asynccontextmanager
async def serve(app):
    """Gives the URL. The socket listens at once, so clients need not wait for the server to start."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running
