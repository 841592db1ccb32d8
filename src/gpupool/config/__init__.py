"""A worker's settings."""

from gpupool.config.engines import DEFAULT_ENGINE_CONFIGS, EnginesConfig, LLMConfig
from gpupool.config.section import ConfigError
from gpupool.config.worker import GPUConfig, ServerConfig, StorageConfig, WorkerConfig, load_config

__all__ = [
    "DEFAULT_ENGINE_CONFIGS",
    "ConfigError",
    "EnginesConfig",
    "GPUConfig",
    "LLMConfig",
    "ServerConfig",
    "StorageConfig",
    "WorkerConfig",
    "load_config",
]
