"""A language model on gpupool's own runtime."""

import gc
import hashlib
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpupool.config import DEFAULT_ENGINE_CONFIGS, ConfigError, LLMConfig
from gpupool.engines.base import EventSink
from gpupool.engines.generation import LLMBackend
from gpupool.engines.hardware import gigabytes
from gpupool.engines.llm import LLMBaseEngine
from gpupool.engines.native.loop import StepLoop
from gpupool.engines.native.model import TextModel
from gpupool.engines.text.tokenizer import Tokenizer, stop_tokens
from gpupool.hub import fetch_model, weights_id
from gpupool.hub.storage import Storage
from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import Task
from gpupool.runtime.load import load_runner, weight_budget
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.sampler import SAMPLER_VERSION

_NOT_LOADED = "The model is not loaded. Call load_model() first."


class LLMEngine(LLMBaseEngine):
    backend_type = LLMBackend.NATIVE

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__(config)
        self._keys = LLMConfig.parse(self.config)
        if self._keys.backend not in ("native", "auto"):
            raise ConfigError(
                f"LLMEngine cannot run the {self._keys.backend} backend. Set backend to native."
            )
        self.config["model_id"] = self._keys.model_id or DEFAULT_ENGINE_CONFIGS["llm"]["model_id"]
        self._loading = threading.Lock()
        self._loop: StepLoop | None = None

    def load_model(self) -> None:
        with self._loading:
            if self.loaded:
                return
            keys, options, ledger = self._keys, self._load_options(), self._keys.storage_ledger
            folder = fetch_model(
                self.config["model_id"],
                revision=keys.revision,
                cache_dir=keys.models_dir,
                allow_pickle=True,  # the owner named this model, and torch reads only weights from it
                allow_code=keys.trust_remote_code,
                max_weight_bytes=weight_budget(options),
                storage=Storage(ledger, gigabytes(keys.max_storage_gb)) if ledger else None,
            )
            self._loop = self._build_loop(folder, options)
            self.device = self._loop.runner.info.device
            self.loaded = True
            self._loop.start()

    def unload_model(self) -> None:
        with self._loading:
            if self._loop is not None:
                self._loop.stop()
                self._loop = None
                gc.collect()  # torch modules hold cycles

    def wait(self) -> None:
        super().wait()
        if (loop := self._loop) is not None and loop.error is not None:
            raise loop.error

    def describe(self) -> EngineInfo:
        loop = self._running()
        info = loop.runner.info
        return EngineInfo(
            model=self.config["model_id"],
            alias=self._keys.alias,
            device=info.device,
            kernels=info.kernels,
            context=info.context,
            max_batch=info.max_batch,
            spilled_bytes=info.spilled_bytes,
            fingerprint=loop.model.fingerprint,
        )

    def submit(self, task: Task, sink: EventSink) -> None:
        if (loop := self._loop) is None:
            sink([Event(task.id, task.attempt, 0, Failed("unavailable", _NOT_LOADED))])
        else:
            loop.submit(task, sink)

    def cancel(self, task_id: str) -> None:
        if (loop := self._loop) is not None:
            loop.cancel(task_id)

    def get_status(self) -> dict[str, Any]:
        status = super().get_status()
        if (loop := self._loop) is not None and self.loaded:
            status |= vars(loop.runner.info) | vars(loop.runner.stats)
        return status

    def supports_prefix_caching(self) -> bool:
        return self._loop is None or self._loop.runner.info.paged

    def supports_batch_inference(self) -> bool:
        return self._loop is None or self._loop.runner.info.paged

    def _cache_counts(self) -> tuple[int, int]:
        if (loop := self._loop) is None:
            return 0, 0
        stats = loop.runner.stats
        return stats.cache_hits, stats.cache_misses

    def _load_options(self) -> LoadOptions:
        keys = self._keys
        return LoadOptions(
            device_id=keys.device_id,
            dtype=keys.dtype,
            quantization=keys.native_quantization,
            context=keys.context,
            max_memory_bytes=gigabytes(keys.max_memory_gb),
            kv_cache_bytes=gigabytes(keys.kv_cache_gb),
            cpu_offload=keys.enable_cpu_offload,
            threads=keys.threads,
            trust_remote_code=keys.trust_remote_code,
        )

    def _build_loop(self, folder: Path, options: LoadOptions) -> StepLoop:
        keys = self._keys
        tokenizer = Tokenizer.load(folder, trust_remote_code=keys.trust_remote_code)
        stops = stop_tokens(folder, tokenizer)
        weights = weights_id(folder)
        runner = load_runner(folder, options)  # last: it is the slowest, and nothing after it can fail
        info = runner.info
        identity = (
            weights,
            tokenizer.digest,
            sorted(stops),
            "native",
            info.dtype,
            info.quantization,
            SAMPLER_VERSION,
        )
        model = TextModel(
            name=keys.alias or self.config["model_id"],
            tokenizer=tokenizer,
            stop_tokens=stops,
            context=info.context,
            vocabulary=info.vocabulary,
            fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest()[:32],
            temperature=keys.temperature,
            max_new_tokens=keys.max_new_tokens,
        )
        return StepLoop(runner, model, on_exit=self._stopped.set)

    def _running(self) -> StepLoop:
        if (loop := self._loop) is None:
            raise TaskError("unavailable", _NOT_LOADED)
        return loop
