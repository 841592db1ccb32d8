"""A language model that reads pictures."""

import dataclasses
import hashlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gpupool.config import DEFAULT_ENGINE_CONFIGS
from gpupool.config.engines import VisionConfig
from gpupool.engines.inference import run_job
from gpupool.engines.native.engine import LLMEngine
from gpupool.engines.native.loop import StepLoop
from gpupool.engines.text.tokenizer import Tokenizer
from gpupool.engines.threads import on_passing_thread
from gpupool.engines.vision.processor import Processor
from gpupool.engines.vision.sight import Sight
from gpupool.runtime.device import compute_dtype
from gpupool.runtime.options import LoadOptions


class VisionEngine(LLMEngine):
    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        given = dict(config or {})
        model = VisionConfig.parse(given).model_id or DEFAULT_ENGINE_CONFIGS["vision"]["model_id"]
        super().__init__(given | {"model_id": model})

    def inference(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """A `vision` job's params, or an `llm` job's, whose `messages` may hold pictures."""
        return run_job(
            self, "llm" if isinstance(params, Mapping) and "messages" in params else "vision", params
        )

    def _load_options(self) -> LoadOptions:
        return dataclasses.replace(super()._load_options(), vision=True)

    def _build_loop(self, folder: Path, options: LoadOptions) -> StepLoop:
        processor = Processor(folder, options.trust_remote_code)
        tokenizer = Tokenizer(processor.tokenizer)  # with the template that knows pictures
        loop = on_passing_thread(partial(super()._build_loop, folder, options))
        identity = repr((loop.model.fingerprint, tokenizer.digest, processor.identity))
        fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        loop.model = dataclasses.replace(loop.model, tokenizer=tokenizer, fingerprint=fingerprint)
        info = loop.runner.info
        device = torch.device(info.device)
        loop.prepare = Sight(processor, device, compute_dtype(getattr(torch, info.dtype), device)).prepare
        return loop
