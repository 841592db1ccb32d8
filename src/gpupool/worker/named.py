"""The models that a worker's settings name."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from gpupool.config import DEFAULT_ENGINE_CONFIGS, WorkerConfig
from gpupool.config.engines import EngineConfig
from gpupool.protocol.media import ModelType


class Named(NamedTuple):
    kind: ModelType
    keys: dict[str, Any]


def named_models(config: WorkerConfig) -> Iterator[Named]:
    """An `llm` entry with no model is left out: the machine is measured to choose one."""
    for kind, entries in config.engines:
        if not config.serves(kind):
            continue
        for entry in entries or [EngineConfig()] * (kind in (config.supported_types or ())):
            if entry.model_id or kind != "llm":
                model = entry.model_id or DEFAULT_ENGINE_CONFIGS[kind]["model_id"]
                yield Named(cast(ModelType, kind), config.engine_keys(entry) | {"model_id": model})
