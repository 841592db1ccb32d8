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
    from gpupool.engines.embedding.engine import EmbeddingEngine, RerankEngine
    from gpupool.engines.image.engine import ImageGenEngine
    from gpupool.engines.native.engine import LLMEngine
    from gpupool.engines.servers.llamacpp import LlamaCppEngine
    from gpupool.engines.servers.openai import OpenAIEngine
    from gpupool.engines.servers.sglang import SGLangEngine
    from gpupool.engines.servers.vllm import VLLMEngine
    from gpupool.engines.speech.engine import WhisperEngine
    from gpupool.engines.vision.engine import VisionEngine

    VLLMAsyncEngine = VLLMEngine

__all__ = [
    "ENGINE_REGISTRY",
    "BaseEngine",
    "EmbeddingEngine",
    "EngineUnavailableError",
    "GenerationConfig",
    "GenerationResult",
    "ImageGenEngine",
    "LLMBackend",
    "LLMBaseEngine",
    "LLMEngine",
    "LlamaCppEngine",
    "OpenAIEngine",
    "RerankEngine",
    "SGLangEngine",
    "TaskError",
    "VLLMAsyncEngine",
    "VLLMEngine",
    "VisionEngine",
    "WhisperEngine",
    "create_llm_engine",
    "get_engine",
    "get_recommended_backend",
    "list_engines",
]


def __getattr__(name: str) -> type[BaseEngine]:
    if engine := exported(name):
        return engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
