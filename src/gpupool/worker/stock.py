"""What a worker must have before it shares out its memory: the machine's measure, and each model's files."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from gpupool.config import WorkerConfig
from gpupool.errors import ModelError
from gpupool.protocol.assignments import Download
from gpupool.worker.engine_process import run_errand
from gpupool.worker.model import Model
from gpupool.worker.pipe import MeasureModel, MeasureSpace, Need
from gpupool.worker.placement import Space
from gpupool.worker.stay import cancel


class Stock:
    def __init__(
        self,
        config: WorkerConfig,
        program: Sequence[str],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
        on_failure: Callable[[Model, ModelError], None],
        on_measured: Callable[[], None],
    ) -> None:
        self.surveys = False  # the machine is measured in full whenever lending starts, before any load
        self.space: Space | None = None
        self.fault: ModelError | None = None  # why there is no `space`
        self.measured_at = -math.inf
        self.errands: dict[object, asyncio.Task[Any]] = {}  # those not yet ended, by what each is about
        self._config = config
        self._program = program
        self._spawn = spawn
        self._on_failure = on_failure
        self._on_measured = on_measured
        self._measured = asyncio.Event()

    async def measured(self) -> Space:
        """Raises `ModelError` if no model can run here."""
        while self.space is None:
            if self.fault:
                raise self.fault
            await self._measured.wait()
        return self.space

    def forget_space(self) -> None:
        self.space = self.fault = None
        self._measured.clear()

    def track(self, subject: object, task: asyncio.Task[Any]) -> None:
        """Have a task that runs a process cancelled when lending ends."""
        self.errands[subject] = task
        task.add_done_callback(lambda _: self.errands.pop(subject))

    def measure(self) -> None:
        """No engine may be running."""
        self.track(Space, self._spawn(self._measure()))

    def fetch(self, model: Model, space: Space, keep: Iterable[str]) -> None:
        """For a pool model's sake, downloads may be deleted: any but those of the models in `keep`."""
        if model not in self.errands:
            kept = tuple(keep) if model.status.assigned else None
            errand = MeasureModel(dict(model.keys), model.kind, space, model.source, kept, model.draft_source)
            self.track(model, self._spawn(self._fetch(model, errand)))

    def stop_fetching(self, model: Model) -> None:
        if model in self.errands:
            cancel(self.errands[model])

    async def _measure(self) -> None:
        gpu, threads = self._config.gpu, next((each.threads for each in self._config.engines.llm), None)
        errand = MeasureSpace(gpu.cards, gpu.max_memory_gb, threads, self.surveys)
        try:
            self.space = await run_errand(self._program, errand, Space, "measuring this machine")
        except ModelError as error:
            self.fault = error
        self.measured_at = time.monotonic()
        self._measured.set()
        self._on_measured()

    async def _fetch(self, model: Model, errand: MeasureModel) -> None:
        if model.status.assigned and not model.status.download:
            model.show_download(Download(0, 0))
        try:
            doing = f"fetching {model.status.model}"
            model.need = await run_errand(self._program, errand, Need, doing, model.show_download)
        except ModelError as error:
            self._on_failure(model, error)
        else:
            model.update(download=None, expected_context=model.need.context)
