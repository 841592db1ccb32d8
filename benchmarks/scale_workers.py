"""Hundreds of workers in one process, with real links and sessions, and engines that only count."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NoReturn, cast

from msgspec.structs import replace

from gpupool.client import AsyncClient
from gpupool.protocol.assignments import Capacity, Card
from gpupool.protocol.enrolment import InviteToken, Join
from gpupool.protocol.events import Accepted, Delta, Event, Output
from gpupool.protocol.frames import (
    WINDOW,
    Assign,
    AttemptId,
    Credit,
    Lending,
    ModelStatus,
    Release,
    Status,
    Submit,
    ToWorker,
)
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import GenerateTask, Task
from gpupool.protocol.timing import Timing
from gpupool.transport.dial import Remote
from gpupool.transport.link import Link, encode
from gpupool.worker.desk import Desk, Sink
from gpupool.worker.session import Session
from gpupool.worker.uplink import Uplink, join

TOKEN = "~"  # the text of every token. Nothing else in a reply holds it
SEATS = 2  # of each engine, so that twice as many streams as workers reach them all

_TIMING = Timing()
_CAPACITY = Capacity(("llm",), (Card(0, "cuda", 24 * 2**30, 9e11, 8e13),))
_PROMPT = tuple(range(100))
_GOING, _LAST = Output((Delta(0, (1,), TOKEN),)), Output((Delta(0, (1,), TOKEN, finish="length"),), True)
_GROUPS = 20  # of workers that step together


@dataclass
class _Run:
    tokens: int
    index: int = 1  # of its next event
    credit: int = WINDOW


class Worker:
    """It names no model, loads what the reconciler assigns, and stands in for its own `Desk`."""

    def __init__(self, name: str, uplink: Uplink) -> None:
        self.links = self.retries = 0  # that it has opened; tasks that came to it from another attempt
        self.status = Status(name, "europe-west", (), boot=secrets.token_hex(8), capacity=_CAPACITY)
        self.uplink = uplink
        self.session: Session | None = None
        self.runs: dict[AttemptId, _Run] = {}
        self._accepted: list[Event] = []  # until the session holds its task

    async def serve(self, link: Link[ToWorker]) -> None:
        self.links += 1
        self.session = session = Session(link, cast(Desk, self), _TIMING)
        try:
            self.report()
            await link.run(lambda frame: self._handle(session, frame))
        finally:
            self.session = None
            session.close()

    def report(self, **changes: object) -> None:
        self.status = replace(self.status, **changes)
        if self.session:
            self.session.link.send(encode(self.status))

    def submit(self, task: Task, sink: Sink, epoch: int | None) -> None:
        assert isinstance(task, GenerateTask)
        assert task.sampling.max_tokens
        self.retries += task.attempt > 0
        self.runs[task.id, task.attempt] = _Run(task.sampling.max_tokens - len(task.generated.get(0, ())))
        accepted = Accepted((_PROMPT,), replace(task.sampling, temperature=0.0, seed=0), "scripted")
        self._accepted.append(Event(task.id, task.attempt, 0, accepted))

    def cancel(self, task_id: str, attempt: int) -> None:
        self.runs.pop((task_id, attempt), None)

    def step(self) -> None:
        """One token for each task, as one message. None is made ahead of its credit, to be sent in bulk."""
        events = []
        for attempt, run in list(self.runs.items()):
            if run.index < run.credit:
                events.append(Event(*attempt, run.index, _GOING if run.index < run.tokens else _LAST))
                run.index += 1
                if run.index > run.tokens:
                    del self.runs[attempt]
        if self.session:
            self.session.deliver(events)

    def _handle(self, session: Session, frame: ToWorker) -> None:
        if isinstance(frame, Assign):
            info = EngineInfo("", None, "cuda", "tuned", 2**20, SEATS, 0, "scripted")
            models = (
                ModelStatus(each.model, each.alias, "ready", replace(info, model=each.model), assigned=each)
                for each in frame.models
            )
            self.report(models=tuple(models), assign=frame.id)
        elif isinstance(frame, Submit | Credit | Release):
            if isinstance(frame, Credit) and (run := self.runs.get(frame.attempt)):
                run.credit = frame.limit
            session.handle(frame)
            if self._accepted:
                session.deliver([self._accepted.pop()])


class Fleet:
    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self.step_seconds = 0.01  # 0: as fast as this process can

    @property
    def expiries(self) -> int:
        """Links that were lost, and tasks that the server took from one worker and gave to another."""
        return sum(each.links - 1 + each.retries for each in self.workers)

    def lend(self, *, paused: bool) -> None:
        for worker in self.workers:
            worker.report(lending=Lending("paused" if paused else "online"))

    async def keep_stepping(self) -> NoReturn:
        clock, due = asyncio.get_running_loop().time, 0.0
        while True:
            for group in range(_GROUPS):
                for worker in self.workers[group::_GROUPS]:
                    if worker.runs:
                        worker.step()
                due = max(due + self.step_seconds / _GROUPS, clock() - self.step_seconds)
                await asyncio.sleep(due - clock())

    async def keep_beating(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TIMING.beat)
            for worker in self.workers:
                if worker.session:
                    worker.session.beat()


@asynccontextmanager
async def fleet(url: str, admin: AsyncClient, size: int) -> AsyncIterator[Fleet]:
    """Each joins by an invite of its own."""
    remote, workers = Remote(url), []
    for number in range(size):
        invite = InviteToken.parse((await admin.create_invite()).token)
        request = Join(secrets.token_urlsafe(32), f"worker-{number}", "europe-west")
        await join(remote, invite.secret, request)
        workers.append(Worker(request.name, Uplink(remote, request.token)))
    whole = Fleet(workers)
    async with asyncio.TaskGroup() as group:
        chores = [each.uplink.stay_linked(each.serve, _TIMING) for each in workers]
        tasks = [group.create_task(each) for each in (*chores, whole.keep_stepping(), whole.keep_beating())]
        yield whole
        for task in tasks:
            task.cancel()
