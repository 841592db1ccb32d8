"""The thread that runs a one-shot model's tasks."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Generic, get_args

from gpupool.engines.base import EventSink
from gpupool.engines.failures import UNLOADED, breakdown, failure_of
from gpupool.engines.oneshot.model import Cancelled, Run, T
from gpupool.protocol.events import Accepted, Failed
from gpupool.protocol.lanes import Lane

_URGENCY = get_args(Lane)

log = logging.getLogger(__name__)


class Breakdown(Exception):
    """Raised by a step after which the model can run nothing more."""


class TaskLoop(Generic[T]):
    def __init__(
        self, step: Callable[[Sequence[Run[T]]], None], max_batch: int, on_exit: Callable[[], None]
    ) -> None:
        self.error: BaseException | None = None  # what killed the loop
        self._step = step
        self._max_batch = max_batch
        self._on_exit = on_exit
        self._changed = threading.Condition()  # guards the next two
        self._runs: dict[str, Run[T]] = {}  # by task id, oldest first
        self._refusal: Failed | None = None  # once set, the loop ends and takes no more tasks
        self._thread = threading.Thread(target=self._main, name="tasks", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End every task. The one that runs stops when it next shows progress."""
        self._close(UNLOADED)
        self._thread.join()

    def submit(self, task: T, sink: EventSink) -> None:
        self.cancel(task.id)
        run = Run(task, sink)
        run.emit(self._refusal or Accepted())
        with self._changed:
            if (refusal := self._refusal) is None:
                self._runs[task.id] = run
                self._changed.notify()
                return
        run.emit(refusal)

    def cancel(self, task_id: str) -> None:
        with self._changed:
            if run := self._runs.pop(task_id, None):
                run.over = True

    def _main(self) -> None:
        try:
            while runs := self._next():
                self._advance(runs)
        except BaseException as error:
            log.exception("The engine's task loop died")
            self.error = error
            self._close(breakdown(error))
        finally:
            self._on_exit()

    def _next(self) -> list[Run[T]]:
        """Waits for some. There are none once it is closed."""
        with self._changed:
            self._runs = {name: run for name, run in self._runs.items() if not run.over}
            self._changed.wait_for(lambda: self._runs or self._refusal)
            runs = sorted(self._runs.values(), key=lambda run: _URGENCY.index(run.task.lane))
        return runs[: self._max_batch]

    def _advance(self, runs: Sequence[Run[T]]) -> None:
        try:
            self._step(runs)
            return
        except Cancelled:
            return
        except Breakdown:
            raise
        except Exception as error:  # noqa: BLE001 (it becomes the task's last event)
            if len(runs) == 1:
                return runs[0].emit(failure_of(error))
        for run in runs:  # outside the handler, whose traceback holds the failed step's tensors
            if not run.over:
                self._advance([run])

    def _close(self, refusal: Failed) -> None:
        with self._changed:
            refusal = self._refusal = self._refusal or refusal
            runs, self._runs = self._runs, {}
            self._changed.notify()
        for run in runs.values():
            run.emit(refusal)
