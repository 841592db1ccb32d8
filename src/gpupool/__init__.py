"""One OpenAI-compatible endpoint on the machines that you already own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpupool.client import *  # noqa: F403
    from gpupool.config import *  # noqa: F403

# Each name is imported on first use, so that importing any one part of the package stays quick.
# ruff: noqa: F405
__all__ = [
    "DEFAULT_ENGINE_CONFIGS",
    "AsyncClient",
    "BadBatchError",
    "Batch",
    "Client",
    "ConfigError",
    "DirectConfig",
    "EmbeddingConfig",
    "EmbeddingResult",
    "EngineConfig",
    "EnginesConfig",
    "GPUConfig",
    "GpupoolError",
    "ImageGenConfig",
    "ImageResult",
    "Job",
    "JobFailedError",
    "LLMConfig",
    "LLMResult",
    "LoadControlConfig",
    "PeerConfig",
    "RefusedError",
    "RequestError",
    "RerankConfig",
    "RerankResult",
    "ResultLine",
    "SGLangConfig",
    "ServerConfig",
    "SpeechResult",
    "StorageConfig",
    "UnreachableError",
    "VLLMConfig",
    "VisionConfig",
    "VisionResult",
    "WaitTimeoutError",
    "WhisperConfig",
    "WorkerConfig",
    "load_config",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    config = import_module("gpupool.config")
    return getattr(config if name in config.__all__ else import_module("gpupool.client"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
