"""Waiting for a job or a batch to end, whether or not the server stays up."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gpupool.client.errors import RequestError, WaitTimeoutError
from gpupool.client.session import pause_after
from gpupool.client.wire import Wire
from gpupool.protocol.batches import Batch
from gpupool.protocol.jobs import Job

log = logging.getLogger(__name__)

Work = TypeVar("Work", Job, Batch)

_FIRST_GAP, _LONGEST_GAP = 0.1, 1.0  # seconds from the start of one look to the start of the next
_REPLY_SECONDS = 2.0  # for the last look, which is made at the deadline


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self.seconds = math.inf if seconds is None else seconds
        self._end = time.monotonic() + self.seconds

    @property
    def left(self) -> float:
        return max(0, self._end - time.monotonic())

    def allow(self, seconds: float) -> float:
        """How long a request that would be given `seconds` may take."""
        return min(seconds, self.left + _REPLY_SECONDS)


async def until_ended(
    wire: Wire,
    id: str,
    look: Callable[[], Awaitable[Work]],
    deadline: Deadline,
    progress: Callable[[Work], object] | None,
) -> Work:
    failures, gap = 0, _FIRST_GAP
    while True:
        began = time.monotonic()
        try:
            work = await look()
        except RequestError as error:
            if not error.passing:
                raise
            if not failures and deadline.left:
                log.warning("Still waiting for %s. %s", id, error)
            state, pause = str(error), pause_after(error, failures)
            failures += 1
        else:
            if progress:
                progress(work)
            if work.ended:
                return work
            reason = work.waiting_reason if isinstance(work, Job) else work.gpupool.waiting_reason
            state, pause = reason or f"Its status is {work.status}.", began + gap - time.monotonic()
            failures, gap = 0, min(gap * 1.5, _LONGEST_GAP)
        if not deadline.left:
            raise WaitTimeoutError(
                f"{id} has not ended within {deadline.seconds:g} s, and goes on. {state}", id
            )
        await wire.sleep(min(max(pause, 0), deadline.left))
