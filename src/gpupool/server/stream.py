"""A task as its client sees it: one stream of outputs, whichever attempt they come from."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from gpupool.protocol.events import Accepted, Output, TaskError
from gpupool.protocol.tasks import Task
from gpupool.server.attempt import Attempt


class Stream:
    """Implements `TaskStream`. It makes one attempt, so an `AttemptLost` reaches the client as an error."""

    recoveries = 0

    def __init__(self, attempt: Attempt, accepted: Accepted) -> None:
        self.accepted = accepted
        self._attempt = attempt

    @classmethod
    async def open(cls, task: Task, start: Callable[[Task], Awaitable[Attempt]], wait: float) -> "Stream":
        """Start the task, and wait for a worker to accept it."""
        attempt = await start(task)
        try:
            async with asyncio.timeout(wait):
                accepted = await attempt.take()
        except BaseException as error:
            attempt.release()
            if isinstance(error, TimeoutError):
                raise TaskError("unavailable", f"No worker accepted the request in {wait:g} s.") from None
            raise
        assert isinstance(accepted, Accepted)
        return cls(attempt, accepted)

    @property
    def route(self) -> tuple[str, ...]:
        return (self._attempt.worker.status.name,)

    async def __aiter__(self) -> AsyncIterator[Output]:
        while True:
            output = await self._attempt.take()
            assert isinstance(output, Output)
            yield output
            if output.last:
                return

    def close(self) -> None:
        self._attempt.release()
