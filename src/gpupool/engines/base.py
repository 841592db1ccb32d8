"""The interface that every engine offers, to a worker and to a Python program."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpupool.protocol.events import Event
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import Task

EventSink = Callable[[Sequence[Event]], None]


class BaseEngine(ABC):
    @abstractmethod
    def load_model(self) -> None: ...

    @abstractmethod
    def unload_model(self) -> None: ...

    @abstractmethod
    def inference(self, params: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self) -> EngineInfo: ...

    @abstractmethod
    def submit(self, task: Task, sink: EventSink) -> None:
        """Start a task and return at once.

        The sink is called from the engine's threads. It gets one step's events, for all of the tasks
        that share it, in one call.
        """

    @abstractmethod
    def cancel(self, task_id: str) -> None:
        """Stop a task, with no further event. An unknown id is ignored."""
