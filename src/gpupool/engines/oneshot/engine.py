"""The base of an engine that answers each task with one result. Importing it imports torch."""

import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from gpupool.config import DEFAULT_ENGINE_CONFIGS
from gpupool.config.engines import EngineConfig
from gpupool.engines.base import BaseEngine, EventSink
from gpupool.engines.failures import NOT_LOADED
from gpupool.engines.inference import run_job
from gpupool.engines.oneshot.loop import Breakdown, TaskLoop
from gpupool.engines.oneshot.model import OneShotModel, Run
from gpupool.engines.threads import on_passing_thread
from gpupool.errors import ModelError
from gpupool.host.sizes import gigabytes
from gpupool.hub import fetch_model
from gpupool.hub.storage import Storage
from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import Task
from gpupool.runtime.device import CPU, free_bytes, memory_errors, pick_device, return_memory
from gpupool.runtime.options import LoadOptions

K = TypeVar("K", bound=EngineConfig)

_TOO_LARGE = "The model does not fit in memory. Choose a smaller one, or free some memory."
_OUT_OF_MEMORY = "The worker ran out of memory on this request. Ask for less at once."


class OneShotEngine(BaseEngine, Generic[K]):
    """A subclass names its type of job and its keys, and adds `_load`."""

    job_type: ClassVar[ModelType]
    keys_type: type[K]
    offloads: ClassVar[bool] = False  # whether it can keep in RAM the weights that do not fit a card

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__(config)
        self.keys = self.keys_type.parse(self.config)
        self.config["model_id"] = self.keys.model_id or DEFAULT_ENGINE_CONFIGS[self.job_type]["model_id"]
        self._loading = threading.Lock()
        self._running: tuple[OneShotModel[Any], TaskLoop[Any]] | None = None

    @abstractmethod
    def _load(self, folder: Path, device: torch.device) -> OneShotModel[Any]:
        """Raises `ModelError` for a model that cannot serve."""

    def load_model(self) -> None:
        with self._loading:
            if self.loaded:
                return
            device = pick_device(LoadOptions(device_id=self.keys.device_id))
            folder = self._fetch(device)
            try:
                with memory_errors():
                    model = on_passing_thread(lambda: self._load(folder, device))
            except torch.OutOfMemoryError as error:
                raise ModelError(_TOO_LARGE) from error
            loop: TaskLoop[Any] = TaskLoop(
                lambda runs: self._step(model, runs), model.max_batch, self._stopped.set
            )
            self._running = model, loop
            self.device = str(device)
            self.loaded = True
            loop.start()

    def unload_model(self) -> None:
        with self._loading:
            if self._running:
                self._running[1].stop()
                self._running = None
                return_memory()

    def wait(self) -> None:
        super().wait()
        if (running := self._running) and running[1].error:
            raise running[1].error

    def inference(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return run_job(self, self.job_type, params)

    def describe(self) -> EngineInfo:
        if (running := self._running) is None:
            raise TaskError(NOT_LOADED.code, NOT_LOADED.message)
        return EngineInfo(
            model=self.config["model_id"],
            alias=self.keys.alias,
            device=self.device,
            kernels=running[0].kernels,
            context=running[0].context,
            max_batch=running[0].max_batch,
            spilled_bytes=running[0].spilled_bytes,
            fingerprint="",  # a task that starts again may do so on any build
        )

    def submit(self, task: Task, sink: EventSink) -> None:
        running, refusal = self._running, NOT_LOADED
        if running:
            model, loop = running
            if isinstance(task, model.task_type):
                return loop.submit(task, sink)
            refusal = Failed("invalid_request", f"{task.model} serves only {self.job_type} tasks.", "model")
        sink([Event(task.id, task.attempt, 0, refusal)])

    def cancel(self, task_id: str) -> None:
        if running := self._running:
            running[1].cancel(task_id)

    def _dtype(self, device: torch.device) -> torch.dtype | None:
        """None: the checkpoint's. A CPU is several times slower in 16 bits than in 32."""
        if self.keys.dtype == "auto":
            return torch.float32 if device == CPU else None
        dtype: torch.dtype = getattr(torch, self.keys.dtype)
        return dtype

    def _room(self, device: torch.device, workspace: int = 0) -> int:
        """The bytes that weights may take there, within the owner's cap."""
        free = free_bytes(device) - workspace
        return min(free, gigabytes(self.keys.max_memory_gb) or free)

    def _fetch(self, device: torch.device) -> Path:
        keys, room = self.keys, self._room(device)
        if self.offloads and keys.enable_cpu_offload and device.type == "cuda":
            room += free_bytes(CPU)
        if self._dtype(device) in (torch.bfloat16, torch.float16):
            room *= 2  # the files may hold float32
        return fetch_model(
            self.config["model_id"],
            kind=self.job_type,
            revision=keys.revision,
            cache_dir=keys.models_dir,
            allow_pickle=not keys.pool_model,  # torch reads only weights from it
            allow_code=keys.trust_remote_code,
            max_weight_bytes=room,
            storage=Storage.of(keys.storage_ledger, keys.max_storage_gb),
        )

    def _step(self, model: OneShotModel[Any], runs: Sequence[Run[Any]]) -> None:
        if self.keys.threads and self.keys.threads != torch.get_num_threads():
            torch.set_num_threads(self.keys.threads)  # each thread has its own count
        try:
            with torch.inference_mode(), memory_errors():
                return model.step(runs)
        except torch.OutOfMemoryError:
            pass  # its traceback holds the step's tensors
        except torch.AcceleratorError as error:  # every later call to that card would fail too
            raise Breakdown(error) from error
        return_memory()
        raise TaskError("engine_error", _OUT_OF_MEMORY)
