"""A language model on gpupool's own runtime."""

import gc
import hashlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from gpupool.config import DEFAULT_ENGINE_CONFIGS, ConfigError, LLMConfig
from gpupool.config.datadir import DataDir
from gpupool.distributed.stage import Stage
from gpupool.engines.base import EventSink
from gpupool.engines.failures import NOT_LOADED
from gpupool.engines.generation import LLMBackend
from gpupool.engines.llm import LLMBaseEngine
from gpupool.engines.native.head import Head
from gpupool.engines.native.loop import StepLoop
from gpupool.engines.native.model import TextModel
from gpupool.engines.text.tokenizer import Tokenizer, stop_tokens
from gpupool.errors import ModelError
from gpupool.host.sizes import gigabytes
from gpupool.hub import fetch_model, outline_folder, weights_id
from gpupool.hub.storage import Storage
from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.media import HiddenTask
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.rings import Ring, RingReport
from gpupool.protocol.tasks import GenerateTask, Task
from gpupool.protocol.timing import Timing
from gpupool.runtime.load import load_layers, load_runner, weight_budget
from gpupool.runtime.options import DiskRoom, DTypeName, LoadOptions
from gpupool.runtime.runner import RunnerInfo
from gpupool.runtime.sampler import SAMPLER_VERSION


class LLMEngine(LLMBaseEngine):
    """With the `layers` key it holds only those, as the head or a stage of a ring: it is a `RingMember`."""

    backend_type = LLMBackend.NATIVE
    timing = Timing()

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__(config)
        self._keys = LLMConfig.parse(self.config)
        if self._keys.backend not in ("native", "auto"):
            raise ConfigError(
                f"LLMEngine cannot run the {self._keys.backend} backend. Set backend to native."
            )
        self.config["model_id"] = self._keys.model_id or DEFAULT_ENGINE_CONFIGS["llm"]["model_id"]
        self._name: str = self._keys.alias or self.config["model_id"]
        self._loading = threading.Lock()
        self._loop: StepLoop | None = None  # of a whole model
        self._member: Head | Stage | None = None  # of some of its layers

    def load_model(self) -> None:
        with self._loading:
            if self.loaded:
                return
            keys, options = self._keys, self._load_options()
            layers = keys.layer_range
            fetch = partial(
                fetch_model,
                cache_dir=keys.models_dir,
                allow_pickle=not keys.pool_model,  # the owner named it, and torch reads only its weights
                max_weight_bytes=weight_budget(options),
                storage=Storage.of(keys.storage_ledger, keys.max_storage_gb),
            )
            if keys.draft:
                options = replace(options, draft=fetch(keys.draft, revision=keys.draft_revision))
            folder = fetch(
                self.config["model_id"],
                revision=keys.revision,
                allow_code=keys.trust_remote_code,
                kind="vision" if options.vision else "llm",
                layers=layers,
            )
            options = replace(options, kv_disk=self._disk_room(folder))
            core = (
                self._build_loop(folder, options)
                if layers is None
                else self._build_part(folder, layers, options)
            )
            if isinstance(core, StepLoop):
                self._loop = core
            else:
                self._member = core
            self.device = self._info().device
            self.loaded = True
            core.start()

    def unload_model(self) -> None:
        with self._loading:
            if core := self._loop or self._member:
                core.stop()
                self._loop = self._member = core = None
                gc.collect()  # torch modules hold cycles

    def wait(self) -> None:
        super().wait()
        if (core := self._loop or self._member) and core.error is not None:
            raise core.error

    def describe(self) -> EngineInfo:
        info, loop, member = self._info(), self._loop, self._member
        text = loop.model if loop else member.text if isinstance(member, Head) else None
        return EngineInfo(
            model=self.config["model_id"],
            alias=self._keys.alias,
            device=info.device,
            kernels=info.kernels,
            context=info.context,
            max_batch=info.max_batch,
            spilled_bytes=info.spilled_bytes,
            fingerprint=text.fingerprint if text else "",
            part=member.part if member else None,
        )

    def join(
        self, ring: Ring, index: int, send: Callable[[bytes], None], report: Callable[[RingReport], None]
    ) -> None:
        if member := self._member:
            member.join(ring, index, send, report)
        else:
            report(RingReport(ring.epoch, "broken", index, "a member holds no range of layers"))

    def leave(self) -> None:
        if member := self._member:
            member.leave()

    def receive(self, hop: bytes) -> None:
        if member := self._member:
            member.receive(hop)

    def submit(self, task: Task, sink: EventSink) -> None:
        if not isinstance(task, GenerateTask | HiddenTask):
            refusal = Failed(
                "invalid_request", f"{self._name} is a language model. Name one of the right type.", "model"
            )
        elif loop := self._taking():
            loop.submit(task, sink)
            return
        elif member := self._member:
            held = member.part.layers
            refusal = Failed(
                "declined",
                f"This machine holds only layers {held.start}:{held.end} of {self._name}, "
                "and leads no ring of the others now.",
            )
        else:
            refusal = NOT_LOADED
        sink([Event(task.id, task.attempt, 0, refusal)])

    def cancel(self, task_id: str) -> None:
        if loop := self._taking():
            loop.cancel(task_id)

    def get_status(self) -> dict[str, Any]:
        status = super().get_status()
        if (member := self._member) and self.loaded:
            status |= vars(member.model.info) | {"tiers": member.model.tiers.get_stats()}
        if (loop := self._taking()) and self.loaded:
            status |= vars(loop.runner.info) | vars(loop.runner.stats)
        return status

    def get_cache_stats(self) -> dict[str, float]:
        """Also the hits of each tier, in tokens, and what this machine's tiers hold."""
        status, stats = self.get_status(), super().get_cache_stats()
        ram, disk = status.get("ram_hits", 0), status.get("disk_hits", 0)
        hits = {"device_hits": max(stats["hits"] - ram - disk, 0), "ram_hits": ram, "disk_hits": disk}
        return stats | hits | dict(status.get("tiers", {}))

    def supports_prefix_caching(self) -> bool:
        return self._loop is None or self._loop.runner.info.paged

    def supports_batch_inference(self) -> bool:
        return self._loop is None or self._loop.runner.info.paged

    def _cache_counts(self) -> tuple[int, int]:
        if (loop := self._taking()) is None:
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
            kv_ram_bytes=gigabytes(keys.kv_ram_gb),
            cpu_offload=keys.enable_cpu_offload,
            threads=keys.threads,
            trust_remote_code=keys.trust_remote_code,
            draft_tokens=keys.draft_tokens,
        )

    def _disk_room(self, folder: Path) -> DiskRoom | None:
        """The admin's models share one folder, since the owner gave one figure for however many they are."""
        keys = self._keys
        if not (room := gigabytes(keys.kv_disk_gb)):
            return None
        name = "pool" if keys.pool_model else hashlib.sha256(ascii(self._name).encode()).hexdigest()[:16]
        return DiskRoom(DataDir(keys.storage_ledger).kv_cache / name, room, weights_id(folder))

    def _build_loop(self, folder: Path, options: LoadOptions) -> StepLoop:
        text_model = self._read_text(folder, options.draft)
        runner = load_runner(folder, options)  # last: it is the slowest, and nothing after it can fail
        return StepLoop(runner, text_model(runner.info), on_exit=self._stopped.set)

    def _build_part(self, folder: Path, layers: range, options: LoadOptions) -> StepLoop | Head | Stage:
        text_model = None if layers.start else self._read_text(folder, options.draft)
        weights = weights_id(folder)
        # The tensors of these layers alone might suggest another dtype than the whole checkpoint's.
        options = replace(
            options, dtype=cast("DTypeName", outline_folder(folder, "llm", options.dtype).dtype)
        )
        model = load_layers(folder, layers, options)
        if text_model is None:
            return Stage(model, weights, self._stopped.set, self.timing)
        if len(layers) == model.spec.layers:
            return StepLoop(model.alone(), text_model(model.info), on_exit=self._stopped.set)
        return Head(model, weights, self._stopped.set, self.timing, text_model(model.info))

    def _read_text(self, folder: Path, draft: Path | None = None) -> Callable[[RunnerInfo], TextModel]:
        """Reads all but the weights now, and gives what completes the model once they are loaded."""
        keys = self._keys
        tokenizer = Tokenizer.load(folder, trust_remote_code=keys.trust_remote_code)
        if draft and (difference := tokenizer.difference(draft)):
            raise ModelError(
                f"{keys.draft} cannot draft for {self._name}, since it has another tokenizer: {difference}. "
                "Choose a smaller model of the same family as the draft model, or none."
            )
        stops = stop_tokens(folder, tokenizer)
        weights = weights_id(folder)

        def complete(info: RunnerInfo) -> TextModel:
            identity = (
                weights,
                tokenizer.digest,
                sorted(stops),
                "native",
                info.dtype,
                info.quantization,
                SAMPLER_VERSION,
            )
            return TextModel(
                name=self._name,
                tokenizer=tokenizer,
                stop_tokens=stops,
                context=info.context,
                vocabulary=info.vocabulary,
                fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest()[:32],
                temperature=keys.temperature,
                max_new_tokens=keys.max_new_tokens,
            )

        return complete

    def _info(self) -> RunnerInfo:
        if loop := self._loop:
            return loop.runner.info
        if member := self._member:
            return member.model.info
        raise TaskError(NOT_LOADED.code, NOT_LOADED.message)

    def _taking(self) -> StepLoop | None:
        """The loop that takes tasks now."""
        return member.loop if isinstance(member := self._member, Head) else self._loop
