"""The models that a worker's settings name, and which of them this version cannot run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpupool.config import DEFAULT_ENGINE_CONFIGS, LLMConfig, WorkerConfig
from gpupool.config.engines import EngineConfig


class Named(NamedTuple):
    keys: dict[str, Any]
    problem: str | None


def named_models(config: WorkerConfig) -> Iterator[Named]:
    """An `llm` entry with no model is left out: the machine is measured to choose one."""
    for kind, entries in config.engines:
        if not config.serves(kind):
            continue
        for entry in entries or [EngineConfig()] * (kind in (config.supported_types or ())):
            if entry.model_id or kind != "llm":
                model = entry.model_id or DEFAULT_ENGINE_CONFIGS[kind]["model_id"]
                yield Named(config.engine_keys(entry) | {"model_id": model}, _problem(kind, entry, model))


def _problem(kind: str, entry: EngineConfig, model: str) -> str | None:
    if not isinstance(entry, LLMConfig):
        return f"This version of gpupool has no {kind} engine to run {model}. Name a model under engines.llm."
    if entry.backend not in ("native", "auto"):
        return (
            f"This version of gpupool has no {entry.backend} backend to run {model}. "
            "Set engines.llm.backend to native."
        )
    return None
