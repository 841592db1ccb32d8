"""A worker's settings."""

from gpupool.config.backends import SGLangConfig, VLLMConfig
from gpupool.config.engines import (
    DEFAULT_ENGINE_CONFIGS,
    EmbeddingConfig,
    EngineConfig,
    EnginesConfig,
    ImageGenConfig,
    LLMConfig,
    RerankConfig,
    VisionConfig,
    WhisperConfig,
)
from gpupool.config.load_control import LoadControlConfig
from gpupool.config.loading import load_config
from gpupool.config.section import ConfigError
from gpupool.config.worker import (
    DirectConfig,
    GPUConfig,
    PeerConfig,
    ServerConfig,
    StorageConfig,
    WorkerConfig,
)

__all__ = [
    "DEFAULT_ENGINE_CONFIGS",
    "ConfigError",
    "DirectConfig",
    "EmbeddingConfig",
    "EngineConfig",
    "EnginesConfig",
    "GPUConfig",
    "ImageGenConfig",
    "LLMConfig",
    "LoadControlConfig",
    "PeerConfig",
    "RerankConfig",
    "SGLangConfig",
    "ServerConfig",
    "StorageConfig",
    "VLLMConfig",
    "VisionConfig",
    "WhisperConfig",
    "WorkerConfig",
    "load_config",
]
