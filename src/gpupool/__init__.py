"""One OpenAI-compatible endpoint on the machines that you already own."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that importing any one part of the package stays quick.
__all__ = [
    "DEFAULT_ENGINE_CONFIGS",
    "EnginesConfig",
    "GPUConfig",
    "LLMConfig",
    "ServerConfig",
    "StorageConfig",
    "WorkerConfig",
    "load_config",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("gpupool.config"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
