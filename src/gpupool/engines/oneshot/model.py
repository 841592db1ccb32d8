"""A loaded model that answers each task with one result, and what it is told of a task under way."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, Literal, TypeVar

from gpupool.engines.base import EventSink
from gpupool.protocol.events import Accepted, Event, Failed, Output, TaskError
from gpupool.protocol.media import MediaResult, OneShot

T = TypeVar("T", bound=OneShot)

_PROGRESS_SECONDS = 1.0  # between the outputs that show progress, at the least


class Cancelled(Exception):
    """Nobody waits for the task any more."""


class Run(Generic[T]):
    """One attempt at a task."""

    def __init__(self, task: T, sink: EventSink) -> None:
        self.task = task
        self.over = False  # it has ended, or was cancelled. The only field that other threads write
        self._sink = sink
        self._index = 0
        self._shown = time.monotonic()

    def progress(self) -> None:
        """Call it between steps. It shows that the engine is not stuck, and raises `Cancelled`."""
        if self.over:
            raise Cancelled
        self.show_progress()

    def show_progress(self) -> None:
        if (now := time.monotonic()) - self._shown >= _PROGRESS_SECONDS:
            self._shown = now
            self.emit(Output(()))

    def finish(self, result: MediaResult) -> None:
        self.emit(Output((), last=True, result=result))

    @contextmanager
    def refusable(self) -> Iterator[None]:
        """A `TaskError` inside ends this task, and the step goes on with the others."""
        try:
            yield
        except TaskError as error:
            self.emit(error.failure)

    def emit(self, body: Accepted | Output | Failed) -> None:
        if not self.over:
            event = Event(self.task.id, self.task.attempt, self._index, body)
            self._index += 1
            if event.final:
                self.over = True
            self._sink([event])


class OneShotModel(ABC, Generic[T]):
    """Its methods are called from one thread. An exception fails only the task that caused it."""

    task_type: type[T]
    kernels: Literal["tuned", "plain"] = "plain"
    context = 0  # tokens of one text, where that means anything
    max_batch = 1  # tasks that `step` takes at once
    spilled_bytes = 0  # weights that did not fit the card and live in RAM

    @abstractmethod
    def step(self, runs: Sequence[Run[T]]) -> None:
        """Work on these tasks, the most urgent first, and `finish` those that are done. The rest come again.

        If it raises, each of the tasks is stepped alone, so it must leave them in a state to go on from.
        """
