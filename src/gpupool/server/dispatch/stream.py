"""A task as its client sees it: one stream of outputs, whichever attempts they come from."""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import AsyncIterator

from msgspec.structs import replace

from gpupool.protocol.events import Accepted, ErrorCode, Failed, Output, TaskError
from gpupool.protocol.media import MAX_MEDIA_BYTES
from gpupool.protocol.task_types import media_bytes
from gpupool.protocol.tasks import GenerateTask, Task
from gpupool.server.bus import Presence
from gpupool.server.dispatch.attempt import Attempt, AttemptLost
from gpupool.server.dispatch.awaited import Awaited
from gpupool.server.dispatch.delivered import Delivered, is_sound
from gpupool.server.dispatch.demand import Demand
from gpupool.server.dispatch.seating import Claim, Seating
from gpupool.server.dispatch.tally import Course

MAX_VANISHED = 3  # workers that a task may lose while its answer does not grow: it may be what kills them
_SLOWEST_LINK = 2**16  # bytes a second at which media is still waited for
_PASSING = frozenset({"declined", "overloaded", "interrupted", "unavailable", "engine_crashed"})


class Stranded(TaskError):
    """No worker took the task, or went on with it."""

    def __init__(self, failure: Failed, vanished: list[str]) -> None:
        super().__init__(failure.code, failure.message, failure.param, failure.retry_after)
        self.vanished = vanished


class Stream:
    """Implements `TaskStream`. Nothing but `close` may be used until `open` has returned."""

    def __init__(self, task: Task, demand: Demand, seating: Seating, course: Course) -> None:
        self.recoveries = 0
        self.shares: Counter[str] = Counter()  # completion tokens, by worker id
        self.stages: dict[str, str] = {}  # the names of its rings' members, by worker id
        self.vanished: list[str] = []  # the `boot` of each worker that was lost under it
        self._task = task
        self._claim = Claim(task, demand)
        self._seating = seating
        self._course = course
        self._attempt: Attempt  # the latest that was accepted
        self._delivered: Delivered | Awaited | None = None
        self._resumable = True  # whether an answer that has begun could go on elsewhere
        self._warmed: set[str] = set()  # workers whose caches its earlier attempts filled
        self._fruitless = 0  # workers lost since the answer last grew
        self._window = 0  # context that it is known to need

    @property
    def accepted(self) -> Accepted:
        assert self._delivered
        return self._delivered.accepted

    @property
    def prompt_tokens(self) -> int:
        assert self._delivered
        return self._delivered.prompt_tokens

    @property
    def worker(self) -> Presence:
        return self._attempt.worker

    @property
    def route(self) -> tuple[str, ...]:
        return self._attempt.route

    @property
    def model(self) -> str:
        """The name under which its worker serves the model."""
        return self._attempt.task.model

    @property
    def stalled(self) -> bool:
        """Whether no worker holds it now."""
        return self._attempt.error is not None

    async def open(self) -> None:
        """Wait for a worker to accept it. Raises `TaskError`."""
        if (size := media_bytes(self._task)) > MAX_MEDIA_BYTES:
            message = (
                f"The request has {size} bytes of media, and a worker takes {MAX_MEDIA_BYTES}. Divide it."
            )
            raise TaskError("invalid_request", message)
        await self._find_worker(None)
        self._course.accepted(self._attempt)

    def close(self, failure: Failed | None) -> None:
        if self._delivered:
            self._attempt.release()
        self._course.ended(self.prompt_tokens if self._delivered else 0, failure)

    async def __aiter__(self) -> AsyncIterator[Output]:
        while True:
            try:
                output = self._sift(await self._attempt.take())
            except TaskError as error:
                self._attempt.fail(error)
                self._warmed.add(self.worker.worker)
                self._prepare_retry(self._attempt, error)
                await self._find_worker(error)
                self.recoveries += 1
                self._course.recovered(self._attempt, error.failure)
                continue
            if output:
                self._course.passed_on(output)
                yield output
                if output.last:
                    return

    def _sift(self, output: Accepted | Output) -> Output | None:
        delivered, attempt = self._delivered, self._attempt
        assert delivered
        assert isinstance(output, Output)
        if not delivered.is_valid(output):
            raise AttemptLost.by_breach()
        worker = attempt.worker.worker
        if isinstance(delivered, Awaited):
            if not output.last:
                return None
            self.shares[worker] += delivered.take(output)
            return output
        if self.recoveries and delivered.cut_short(output, attempt.context):
            self._window = delivered.full_window
            raise AttemptLost("it outgrew its worker's context")
        if new := delivered.take(output, own_cache=worker in self._warmed):
            made, more = self.shares.total(), sum(len(delta.tokens) for delta in new.deltas)
            self.shares.update(map(attempt.lender, range(made, made + more)))
            self._fruitless = self._claim.waited = self._claim.stranded = 0
        return new

    async def _find_worker(self, cause: TaskError | None) -> None:
        while True:
            try:
                attempt = await self._seating.seat(self._claim)
            except TaskError as error:
                raise self._stranded(error.failure, cause) from None
            try:
                await self._adopt(attempt)
            except TaskError as error:
                attempt.fail(error)
                self._prepare_retry(attempt, cause := error)
            except asyncio.CancelledError:
                attempt.release()
                raise
            else:
                return

    async def _adopt(self, attempt: Attempt) -> None:
        patience = self._seating.patience(self._claim) + media_bytes(self._task) // _SLOWEST_LINK
        try:
            async with asyncio.timeout(patience):
                accepted = await attempt.take()
        except TimeoutError:
            failure = Failed("unavailable", f"No worker accepted the request in {patience:g} s. Try again.")
            raise Stranded(failure, self.vanished) from None
        assert isinstance(accepted, Accepted)
        if not isinstance(self._task, GenerateTask):
            self._delivered = Awaited(self._task, accepted)
        elif not is_sound(self._task, accepted):
            raise AttemptLost.by_breach()
        elif self._delivered is None or not self._delivered.begun:
            self._delivered = Delivered(self._task, accepted, attempt.context)
        elif accepted.fingerprint != self.accepted.fingerprint:
            raise AttemptLost("another build of the model took it")
        self._attempt, self._resumable = attempt, accepted.resumable
        self.stages |= {each.worker_id: each.worker for each in attempt.members}

    def _prepare_retry(self, attempt: Attempt, error: TaskError) -> None:
        """Change the claim to ask for what the next attempt needs. Raises if none could succeed."""
        claim, code = self._claim, error.failure.code
        if code == "context_length_exceeded":
            self._window = attempt.context + 1
            if not self._seating.prospect(claim.demand.needs._replace(window=self._window)).hopeful:
                raise error
        elif code not in _PASSING or isinstance(error, Stranded):
            raise error
        elif code == "engine_crashed" and attempt.task.alone:
            message = "The engine crashed on this request, also when it ran alone. It is not tried again."
            raise TaskError("engine_crashed", message)
        elif isinstance(error, AttemptLost) and error.blame == "vanished":
            self.vanished.append(attempt.worker.status.boot)
            self._fruitless += 1
            if self._fruitless >= MAX_VANISHED:
                message = f"{MAX_VANISHED} workers in a row were lost while they held this request."
                raise Stranded(Failed("unavailable", message), self.vanished)

        task, demand = self._task, claim.demand
        needs = demand.needs._replace(window=self._window)
        if isinstance(delivered := self._delivered, Delivered) and delivered.begun:
            if not self._resumable:
                message = f"The answer broke off: {error} Its backend cannot go on from there. Try again."
                raise Stranded(
                    Failed(code if code == "engine_crashed" else "unavailable", message), self.vanished
                )
            task = delivered.resumed()
            window = max(self._window, delivered.least_window)
            needs = needs._replace(fingerprint=self._attempt.fingerprint, window=window)
            demand = dataclasses.replace(demand, full_window=delivered.full_window)
        alone = demand.alone or code == "engine_crashed"
        claim.task = replace(task, attempt=attempt.task.attempt + 1, alone=alone)
        claim.demand = dataclasses.replace(demand, needs=needs, alone=alone)
        claim.returning = True
        claim.avoid.add(attempt.offer.machine)

    def _stranded(self, failure: Failed, cause: TaskError | None) -> Stranded:
        if cause is None:
            return Stranded(failure, self.vanished)
        if cause.failure.code == "context_length_exceeded":
            if not self._seating.prospect(self._claim.demand.needs).hopeful:  # no other had more after all
                failure = cause.failure
        elif cause.failure.code == "declined":
            failure = replace(failure, message=f"{failure.message} The last said: {cause.failure.message}")
        elif self._delivered and cause.failure != failure:
            message = f"The answer broke off: {cause.failure.message} {failure.message}"
            code: ErrorCode = "overloaded" if failure.code == "overloaded" else "unavailable"
            failure = Failed(code, message, retry_after=failure.retry_after)
        return Stranded(failure, self.vanished)
