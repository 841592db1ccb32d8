"""One try at a task on one worker, seen from the server: its events in order, or the reason why not."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, Self

from gpupool.protocol.events import Accepted, Event, Failed, Output, TaskError
from gpupool.protocol.frames import WINDOW, AttemptId, Credit, Release, Standing, Submit, ToWorker
from gpupool.protocol.tasks import GenerateTask, Task
from gpupool.server.dispatch.choice import load
from gpupool.server.dispatch.machine import Offer
from gpupool.server.dispatch.speed import Speed, slowdown

_LEAST_STEPS = 4  # fewer say little of an engine's speed,
_LEAST_PREFILL = 64  # as do fewer tokens of a prompt
_LONGEST_REASON = 4096  # characters kept of a worker's error, which a job's row will hold


class AttemptLost(TaskError):
    """The attempt broke off through no fault of the task, so another worker could go on with it."""

    def __init__(self, reason: str, blame: Literal["vanished", "worker"] | None = None) -> None:
        super().__init__("unavailable", f"{reason.capitalize()}.")
        self.blame = blame

    @classmethod
    def by_breach(cls) -> Self:
        return cls("its worker broke the protocol", "worker")


class Attempt:
    """Invariant: taken <= received <= granted + 1, so the inbox is bounded."""

    def __init__(
        self,
        task: Task,
        offer: Offer,
        send: Callable[[ToWorker], None],
        on_room: Callable[["Attempt"], None],
        patience: int,
    ) -> None:
        """It is lost when its worker says nothing of it for `patience` beats.

        It holds a seat until it is released. `on_room` hears of that, and of each choice that ends sooner.
        """
        self.id: AttemptId = (task.id, task.attempt)
        self.task = task
        self.offer = offer
        self.worker = offer.worker  # this and the next four are as they were at the start
        self.route = offer.route
        self.members = offer.ring.members if offer.ring else ()
        self.context = offer.context
        self.fingerprint = offer.model.info.fingerprint if offer.model.info else None
        self.settled = False  # the worker has forgotten it, or has been told to for long enough
        self.released = False
        self.error: TaskError | None = None
        self.received = 0
        self._submit = Submit(task, offer.ring_epoch)  # the head's next ring may hold a guest
        self._send = send
        self._on_room = on_room
        self._patience = patience
        self._inbox: deque[Accepted | Output] = deque()
        self._arrival = asyncio.Event()
        self._taken = 0
        self._granted = WINDOW
        self._silent_beats = 0
        self._released_beats = 0
        self._quiet = False  # no event came since the last beat
        self._stopwatch = _Stopwatch()
        choices = len(task.prompts) * task.n if isinstance(task, GenerateTask) else 1
        self._sequences = max(choices, 1)  # that have not finished
        offer.count(task.lane, 1, self._sequences)
        offer.alone = task.lane if task.alone else None
        send(self._submit)

    @property
    def speed(self) -> Speed:
        return self._stopwatch.read()

    @property
    def is_fresh(self) -> bool:
        """Whether it began, or was last heard of, well within the silence that loses a worker."""
        return self._silent_beats < self._patience // 2

    def lender(self, token: int) -> str:
        """The worker to credit with the nth token. A ring's members take turns, by their layers."""
        if not self.members:
            return self.worker.worker
        layer = (hash(self.task.id) + token) % self.members[-1].layers.end
        return next(each.worker_id for each in self.members if layer < each.layers.end)

    async def take(self) -> Accepted | Output:
        """The next event. Raises `TaskError`, or `AttemptLost`, after all that came before the fault.

        Steps that have piled up come as one, so that a server that falls behind spends less on each token.
        """
        while not self._inbox:
            if self.error:
                raise self.error
            self._arrival.clear()
            await self._arrival.wait()
        bodies = [self._inbox.popleft()]
        while self._inbox and _is_midway(self._inbox[0]) and _is_midway(bodies[-1]):
            bodies.append(self._inbox.popleft())
        self._taken += len(bodies)
        if self._granted - self._taken <= WINDOW // 2 and not self.released:
            self._grant()
        if len(bodies) == 1:
            return bodies[0]
        return Output(tuple(delta for each in bodies if isinstance(each, Output) for delta in each.deltas))

    def receive(self, event: Event) -> None:
        if self.released or event.index < self.received:
            return
        body = event.body
        self._quiet, self._silent_beats = False, 0
        if isinstance(body, Failed):  # it counts even after a gap, which loses only tokens that never left
            message, param = body.message[:_LONGEST_REASON], body.param and body.param[:_LONGEST_REASON]
            self.fail(TaskError(body.code, message, param, body.retry_after))
        elif event.index > self.received:
            self.fail(AttemptLost("part of it was lost on the way"))
        elif event.index >= self._granted or isinstance(body, Accepted) != (event.index == 0):
            self.fail(AttemptLost.by_breach())
        else:
            if isinstance(self.task, GenerateTask):
                self._stopwatch.note(event.index, body, self.task, self.offer)
            self.received += 1
            self._inbox.append(body)
            self._arrival.set()
            if event.final:
                self.release()
            elif self._sequences > 1 and isinstance(body, Output):
                self._shrink(min(sum(bool(delta.finish) for delta in body.deltas), self._sequences - 1))

    def hear(self, standing: Standing) -> None:
        self._silent_beats = 0
        if standing.state == "ended":
            self.fail(AttemptLost("its worker gave it up"))
            self.settled = True
        elif standing.state == "unknown" and not self.received and not self.released:
            self._send(self._submit)

    def beat(self) -> None:
        """Repeat whatever may have been lost."""
        self._silent_beats += 1
        if self.released:
            self._send(Release(self.id))
            self._released_beats += 1
            self.settled = self._released_beats > self._patience  # any later event draws a `Release` too
        elif self._silent_beats > self._patience:
            self.fail(AttemptLost("its worker stopped answering", "vanished"))
        elif self._quiet:
            self._grant()
        self._quiet = True

    def fail(self, error: TaskError) -> None:
        """End it with an error, unless it has ended."""
        if not self.released:
            self.error = error
            self._arrival.set()
            self.release()

    def release(self) -> None:
        """Tell the worker to stop, if it has not, and to forget the attempt."""
        if not self.released:
            self.released = True
            self._send(Release(self.id))
            self.offer.count(self.task.lane, -1, -self._sequences)
            if self.task.alone:
                self.offer.alone = None
            self._on_room(self)

    def _shrink(self, finished: int) -> None:
        if finished:
            self._sequences -= finished
            self.offer.count(self.task.lane, 0, -finished)
            self._on_room(self)

    def _grant(self) -> None:
        self._granted = self._taken + WINDOW
        self._send(Credit(self.id, self._granted))


def _longest(output: Output) -> int:
    """The most tokens that it gives to one choice, and at least one."""
    if len(output.deltas) == 1:
        return len(output.deltas[0].tokens) or 1
    return max(output.token_counts().values(), default=1)


def _is_midway(body: Accepted | Output) -> bool:
    """Whether it is a step of one choice that goes on."""
    return isinstance(body, Output) and len(body.deltas) == 1 and not (body.last or body.deltas[0].finish)


class _Stopwatch:
    """Steps are timed only within the first window of events, which no slow reader can hold up."""

    def __init__(self) -> None:
        self._latest = 0.0
        self._prompt_tokens = 0
        self._prefill_seconds = 0.0
        self._prefill = 0.0
        self._steps = 0
        self._tokens = 0  # of one choice, in those steps: a step whose draft was accepted gives several
        self._step_seconds = 0.0  # as if each step had held one sequence

    def note(self, index: int, body: Accepted | Output, task: GenerateTask, offer: Offer) -> None:
        if index < WINDOW:
            now = time.perf_counter()
            elapsed, self._latest = now - self._latest, now
            if isinstance(body, Accepted):
                # With other work in the engine, the wait for the first token is not this prompt's alone.
                if offer.tasks == 1 and len(body.prompts) == 1 and not task.generated:
                    self._prompt_tokens = len(body.prompts[0])
            elif index == 1:
                self._prefill_seconds = elapsed if offer.tasks == 1 else 0.0
            else:
                self._steps += 1
                self._tokens += _longest(body)
                self._step_seconds += elapsed / slowdown(min(load(offer, "batch"), offer.max_batch))
        if isinstance(body, Output) and body.last and body.deltas:
            computed = self._prompt_tokens - body.deltas[-1].cached
            if computed >= _LEAST_PREFILL and task.n == 1:
                self._prefill = self._prefill_seconds / computed

    def read(self) -> Speed:
        return Speed(self._step_seconds / self._tokens if self._steps >= _LEAST_STEPS else 0.0, self._prefill)
