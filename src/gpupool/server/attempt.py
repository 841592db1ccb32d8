"""One try at a task on one worker, seen from the server: its events in order, or the reason why not."""

import asyncio
from collections import deque
from collections.abc import Callable

from gpupool.protocol.events import Accepted, Event, Failed, Output, TaskError
from gpupool.protocol.frames import WINDOW, AttemptId, Credit, Release, Standing, Submit, ToWorker
from gpupool.protocol.tasks import Task
from gpupool.server.bus import Presence


class AttemptLost(TaskError):
    """The attempt broke off through no fault of the task, so another worker could go on with it."""

    def __init__(self, reason: str) -> None:
        super().__init__("unavailable", f"The answer broke off: {reason}. Send the request again.")


class Attempt:
    """Invariant: taken <= received <= granted + 1, so the inbox is bounded."""

    def __init__(self, task: Task, worker: Presence, send: Callable[[ToWorker], None], patience: int) -> None:
        """The attempt is lost when its worker says nothing of it for `patience` beats."""
        self.id: AttemptId = (task.id, task.attempt)
        self.worker = worker
        self.settled = False  # the worker has forgotten it, so there is nothing more to say
        self._task = task
        self._send = send
        self._patience = patience
        self._inbox: deque[Accepted | Output | TaskError] = deque()
        self._arrival = asyncio.Event()
        self._received = 0
        self._taken = 0
        self._granted = WINDOW
        self._silent_beats = 0
        self._quiet = False  # no event came since the last beat
        self._released = False
        send(Submit(task))

    async def take(self) -> Accepted | Output:
        """The next event. Raises `TaskError`, or `AttemptLost`, after all that came before the fault."""
        while not self._inbox:
            self._arrival.clear()
            await self._arrival.wait()
        body = self._inbox.popleft()
        if isinstance(body, TaskError):
            raise body
        self._taken += 1
        if self._granted - self._taken <= WINDOW // 2 and not self._released:
            self._grant()
        return body

    def receive(self, event: Event) -> None:
        if self._released or event.index < self._received:
            return
        body = event.body
        self._quiet, self._silent_beats = False, 0
        if event.index > self._received:
            self.fail(AttemptLost("part of it was lost on the way"))
        elif isinstance(body, Failed):
            self.fail(TaskError(body.code, body.message, body.param))
        elif event.index >= self._granted or isinstance(body, Accepted) != (event.index == 0):
            self.fail(AttemptLost("its worker broke the protocol"))
        else:
            self._received += 1
            self._inbox.append(body)
            self._arrival.set()
            if event.final:
                self.release()

    def hear(self, standing: Standing) -> None:
        self._silent_beats = 0
        if standing.state == "ended":
            self.fail(AttemptLost("its worker gave it up"))
            self.settled = True
        elif standing.state == "unknown" and not self._received and not self._released:
            self._send(Submit(self._task))

    def beat(self) -> None:
        """Repeat whatever may have been lost."""
        self._silent_beats += 1
        if self._released:
            self._send(Release(self.id))
        elif self._silent_beats > self._patience:
            self.fail(AttemptLost("its worker stopped answering"))
        elif self._quiet:
            self._grant()
        self._quiet = True

    def fail(self, error: TaskError) -> None:
        """End it with an error, unless it has ended."""
        if not self._released:
            self._inbox.append(error)
            self._arrival.set()
            self.release()

    def release(self) -> None:
        """Tell the worker to stop, if it has not, and to forget the attempt."""
        if not self._released:
            self._released = True
            self._send(Release(self.id))

    def _grant(self) -> None:
        self._granted = self._taken + WINDOW
        self._send(Credit(self.id, self._granted))
