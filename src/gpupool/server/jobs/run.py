"""One run of a claimed job, from its stored input to a verdict: it has ended, or it must be queued again."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace as copy_with

import msgspec
from msgspec.structs import replace

from gpupool.api.service import Caller
from gpupool.host.logs import request_id
from gpupool.protocol.events import Failed, TaskError
from gpupool.protocol.tasks import GenerateTask
from gpupool.server.dispatch import Dispatcher, Stranded, Stream
from gpupool.server.jobs.kinds import Kind
from gpupool.server.jobs.ledger import Claim, Ending
from gpupool.server.keys import Meter
from gpupool.server.terms import Terms

MAX_VANISHED = 3

# These say nothing about the job, so it waits for another run at no cost.
_PASSING = frozenset(
    {"unavailable", "overloaded", "declined", "interrupted", "rate_limited", "model_not_found"}
)

log = logging.getLogger(__name__)


class Run:
    def __init__(self, claim: Claim, caller: Caller, meter: Meter, dispatcher: Dispatcher) -> None:
        self.claim = claim
        self.stream: Stream | None = None  # once a worker has accepted it
        self._caller = copy_with(caller, user=claim.user_id, region=claim.region)
        self._meter = meter
        self._dispatcher = dispatcher
        self._deadline: asyncio.Timeout | None = None  # while its answer is read
        self._lost = [boot for boot in claim.vanished or () if not dispatcher.is_alive(boot)]

    @property
    def vanished(self) -> list[str]:
        """The workers that were lost under the job, less those that only lost their link and are back."""
        boots = {*self._lost, *(self.stream.vanished if self.stream else ())}
        return sorted(boot for boot in boots if not self._dispatcher.is_alive(boot))

    def stop_if_deadly(self) -> None:
        """Dispatch would offer it to one worker after another, for as long as each gave a token first."""
        if self._deadline and not self._deadline.expired() and len(self.vanished) >= MAX_VANISHED:
            self._deadline.reschedule(0)

    async def perform(self, kind: Kind, accepted: Callable[[], None], grace: float) -> Ending | None:
        """None: queue it again. `grace` is how long a lost link has to come back."""
        try:
            return Ending("completed", msgspec.json.encode(await self._answer(kind, accepted)))
        except TaskError as error:
            failure = error.failure
            self._lost += error.vanished if isinstance(error, Stranded) else ()
        except Exception:  # the job would meet the same fault after each restart of the server
            log.exception("The job %s failed", self.claim.id)
            return Ending.failed("internal_error", "The server failed unexpectedly. Its log has the cause.")
        return await self._judge(failure, grace)

    async def _answer(self, kind: Kind, accepted: Callable[[], None]) -> object:
        claim = self.claim
        order = await kind.load(claim)
        request_id.set(order.task.request_id or claim.id)  # a batch's line has no request of its own
        task = replace(order.task, id=f"{claim.id}-{claim.attempt}")  # a worker may still hold an earlier run
        if isinstance(task, GenerateTask) and task.sampling.seed is None:
            task = replace(task, sampling=replace(task.sampling, seed=claim.seed))
        terms = Terms(claim.queue.lane, claim.priority, cross_region=claim.queue.only_region is None)
        async with self._meter.run(task, self._caller, terms) as stream:
            self.stream = stream
            accepted()
            try:
                async with asyncio.timeout(claim.timeout_seconds) as self._deadline:
                    return await kind.answer(replace(order, task=task), stream)
            except TimeoutError:
                if stream.recoveries or stream.stalled:  # only an undisturbed run shows that it is too long
                    raise TaskError("interrupted", "Its time went on changing workers.") from None
                message = (
                    f"The job ran past its `timeout_seconds` of {claim.timeout_seconds:g}. Allow it more."
                )
                raise TaskError("timeout", message) from None
            finally:
                self._deadline = None

    async def _judge(self, failure: Failed, grace: float) -> Ending | None:
        if failure.code not in _PASSING:
            return Ending.failed(failure.code, failure.message, failure.param)
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while len(self.vanished) >= MAX_VANISHED:
                    await self._dispatcher.changed()
            return None
        message = (
            f"{MAX_VANISHED} workers vanished while they ran this job, so it may be what ends them. "
            "See their logs before you send it again."
        )
        return Ending.failed("workers_vanished", message)
