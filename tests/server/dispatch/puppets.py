"""A dispatcher whose clock a test advances, and workers on its bus that say only what the test tells them."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec.structs import replace

from gpupool.api.service import Caller
from gpupool.protocol.events import Accepted, Delta, Event, Output, TaskError
from gpupool.protocol.frames import Credit, Events, Lending, Load, ModelStatus, Standing, Status, Submit
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import GenerateTask, Sampling, TextPrompt
from gpupool.protocol.timing import Timing
from gpupool.server.bus import POOL, LocalBus, Presence, Report
from gpupool.server.dispatch import Dispatcher
from gpupool.server.terms import Terms

PROMPT = (7, 7, 7)
_ids = itertools.count()


def presence(
    name="w", *, region="here", guest=False, online=True, lending=None, state="ready", status=None, **engine
):
    info = replace(EngineInfo("M", None, "cpu", "plain", 100, 8, 0, "build"), **engine)
    model = ModelStatus(info.model, info.alias, state, info, "no memory" if state == "failed" else None)
    said = Status(
        name, region, (replace(model, **status or {}),), lending or Lending(), boot=f"boot of {name}"
    )
    return Presence(name, f"link.{name}", 1.0, said, online, guest)


async def settle():
    """Let every message arrive, and whatever it wakes run."""
    for _ in range(40):
        await asyncio.sleep(0)


class Puppet:
    """It accepts every task, unless it has a `refusal`. While `frozen`, it says nothing."""

    def __init__(self, bus, name, traits):
        self.bus, self.name, self.traits = bus, name, traits
        self.refusal, self.frozen = None, False
        self.submitted, self.epochs, self.loads, self.held, self.indexes = [], [], [], {}, {}

    def announce(self, **traits):
        self.traits |= traits
        if not self.frozen:
            self.bus.publish(POOL, presence(self.name, **self.traits))

    def hear(self, order):
        frame, self.owner = order.frame, order.reply_to
        if self.frozen:
            return
        if isinstance(frame, Load):
            self.loads.append(frame)
        elif isinstance(frame, Submit):
            task = self.held[frame.task.id] = frame.task
            self.submitted.append(task)
            self.epochs.append(frame.epoch)
            self.indexes[task.id] = 0
            sampling = replace(task.sampling, seed=task.sampling.seed or len(self.name))
            accepted = Accepted(
                (PROMPT,) * len(task.prompts), sampling, self.traits.get("fingerprint", "build")
            )
            self.say(task.id, self.refusal or accepted)
        elif isinstance(frame, Credit):
            self.report(Standing(frame.attempt, "held"))
        else:
            if (task := self.held.get(frame.attempt[0])) and task.attempt == frame.attempt[1]:
                del self.held[task.id]
            self.report(Standing(frame.attempt, "ended"))

    def report(self, frame):
        self.bus.publish(self.owner, Report(f"link.{self.name}", frame))

    def say(self, task_id, body):
        self.report(Events([Event(task_id, self.held[task_id].attempt, self.indexes[task_id], body)]))
        self.indexes[task_id] += 1

    async def give(self, client, *tokens, finish=None, choice=0, cached=0, last=None):
        delta = Delta(choice, tokens, finish=finish, cached=cached)
        self.say(client.id, Output((delta,), bool(finish) if last is None else last))
        await settle()

    async def end(self, client, failure=None):
        self.say(client.id, failure or Output((Delta(0, (1,), finish="stop"),), True))
        await settle()

    async def change(self, **traits):
        self.announce(**traits)
        await settle()


class Client:
    def __init__(self, dispatcher, task, caller, terms):
        self.id, self.deltas, self.stream, self.error = task.id, [], None, None
        self.reading = asyncio.create_task(self._read(dispatcher.run(task, caller, terms)))

    async def _read(self, run):
        try:
            async with run as self.stream:
                async for output in self.stream:
                    self.deltas += output.deltas
        except TaskError as error:
            self.error = error

    @property
    def tokens(self):
        return [token for delta in self.deltas for token in delta.tokens]

    @property
    def failure(self):
        return self.error and self.error.failure

    @property
    def route(self):
        return self.stream and self.stream.route[0]

    @property
    def done(self):
        return self.reading.done() and not self.reading.exception() and not self.error


class _Stepped(Dispatcher):
    async def _keep_beating(self):
        await asyncio.Event().wait()


class Stage:
    def __init__(self, stack):
        self.stack, self.bus, self.timing = stack, LocalBus(), Timing()
        self.dispatcher = _Stepped(self.bus, self.timing)
        self.puppets = []

    async def worker(self, name="w", **traits):
        self.puppets.append(puppet := Puppet(self.bus, name, traits))
        await self.stack.enter_async_context(self.bus.subscribe(f"link.{name}", puppet.hear))
        await puppet.change()
        return puppet

    async def ask(
        self, text="hi", *, model="m", lane="live", n=1, max_tokens=20, terms=None, key="k", **caller
    ):
        task = GenerateTask(f"t{next(_ids)}", model, (TextPrompt(text),), Sampling(max_tokens), n=n)
        client = Client(self.dispatcher, task, Caller(key, **caller), terms or Terms(lane))
        self.stack.callback(client.reading.cancel)
        await settle()
        return client

    async def pass_seconds(self, seconds):
        for _ in range(self.timing.beats(seconds)):
            for puppet in self.puppets:
                puppet.announce()
            await settle()
            self.dispatcher.beat()
            await settle()


@asynccontextmanager
async def staged():
    async with AsyncExitStack() as stack:
        stage = Stage(stack)
        await stack.enter_async_context(stage.dispatcher.listening())
        yield stage
