"""Run a model in this process, with no server. Torch is imported only with an engine that needs it."""

from typing import TYPE_CHECKING

from gpupool.engines.base import BaseEngine
from gpupool.engines.generation import GenerationConfig, GenerationResult, LLMBackend
from gpupool.engines.llm import LLMBaseEngine
from gpupool.engines.registry import (
    ENGINE_REGISTRY,
    EngineUnavailableError,
    create_llm_engine,
    exported,
    get_engine,
    get_recommended_backend,
    list_engines,
)
from gpupool.protocol.events import TaskError

if TYPE_CHECKING:
    from gpupool.engines.native.engine import LLMEngine

__all__ = [
    "ENGINE_REGISTRY",
    "BaseEngine",
    "EngineUnavailableError",
    "GenerationConfig",
    "GenerationResult",
    "LLMBackend",
    "LLMBaseEngine",
    "LLMEngine",
    "TaskError",
    "create_llm_engine",
    "get_engine",
    "get_recommended_backend",
    "list_engines",
]


def __getattr__(name: str) -> type[BaseEngine]:
    if engine := exported(name):
        return engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
