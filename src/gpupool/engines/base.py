"""The interface that every engine offers, to a worker and to a Python program."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpupool.protocol.events import Event, Failed
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import Task

EventSink = Callable[[Sequence[Event]], None]


class BaseEngine(ABC):
    """A subclass needs only the three abstract methods, and sets `loaded` and `device` in them."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.config = dict(config or {})
        self.device = "cpu"
        self._stopped = threading.Event()
        self._stopped.set()

    @abstractmethod
    def load_model(self) -> None:
        """Fetch the model if need be, and make it ready."""

    @abstractmethod
    def unload_model(self) -> None:
        """End whatever runs, and free the memory."""

    @abstractmethod
    def inference(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Run one job and wait for its result."""

    @property
    def loaded(self) -> bool:
        return not self._stopped.is_set()

    @loaded.setter
    def loaded(self, loaded: bool) -> None:
        if loaded:
            self._stopped.clear()
        else:
            self._stopped.set()

    def wait(self) -> None:
        """Block until the model is unloaded. If the engine broke down instead, raise the cause."""
        self._stopped.wait()

    def get_status(self) -> dict[str, Any]:
        return {"loaded": self.loaded, "device": self.device, "model_id": self.config.get("model_id")}

    def describe(self) -> EngineInfo:
        """What a worker tells the pool about the loaded model."""
        return EngineInfo(
            model=self.config.get("model_id", type(self).__name__),
            alias=self.config.get("alias"),
            device=self.device,
            kernels="plain",
            context=0,
            max_batch=1,
            spilled_bytes=0,
            fingerprint="",
        )

    def submit(self, task: Task, sink: EventSink) -> None:
        """Start a task and return at once. It replaces a running task that has the same id.

        The sink is called from the engine's threads, or from this one if the engine cannot take the task.
        It gets one step's events, for all of the tasks that share it, in one call.
        """
        refusal = Failed("invalid_request", f"{type(self).__name__} does not stream text. Use inference().")
        sink([Event(task.id, task.attempt, 0, refusal)])

    def cancel(self, task_id: str) -> None:  # noqa: B027 (the default `submit` leaves nothing running)
        """Stop a task, with no further event but those already on their way. An unknown id is ignored."""
