"""A worker's settings, and the order in which their sources count."""

import os
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat

from gpupool.config.engines import EnginesConfig, LLMConfig
from gpupool.config.section import AnyCase, Env, Folder, Section
from gpupool.config.sources import Draft, load_dotenv, read_yaml

DEFAULT_FILE = Path("config.yaml")

_Commas = BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value)
TaskTypes = Annotated[list[Annotated[Literal["llm"], AnyCase]], Field(min_length=1), _Commas]
LogLevel = Annotated[Literal["debug", "info", "warning", "error", "critical"], AnyCase]


class ServerConfig(Section):
    url: Annotated[str, Env("GPU_SERVER_URL")] = "http://localhost:8000"
    timeout: Annotated[PositiveFloat, Env("GPU_SERVER_TIMEOUT")] = 30
    verify_ssl: Annotated[bool, Env("GPU_SERVER_VERIFY_SSL")] = True


class GPUConfig(Section):
    device_id: Annotated[NonNegativeInt, Env("GPU_DEVICE_ID")] = 0
    max_memory_gb: Annotated[PositiveFloat | None, Env("GPU_MAX_MEMORY_GB")] = None
    enable_cpu_offload: Annotated[bool, Env("GPU_ENABLE_CPU_OFFLOAD")] = True


class StorageConfig(Section):
    models_dir: Annotated[Folder | None, Env("GPU_MODELS_DIR")] = None  # None: the Hugging Face cache


class WorkerConfig(Section):
    name: Annotated[str, Env("GPU_WORKER_NAME")] = Field(default_factory=socket.gethostname)
    region: Annotated[str, Env("GPU_REGION")] = "asia-east"
    server: ServerConfig = ServerConfig()
    gpu: GPUConfig = GPUConfig()
    storage: StorageConfig = StorageConfig()
    supported_types: Annotated[TaskTypes | None, Env("GPU_SUPPORTED_TYPES")] = None  # None: not restricted
    engines: EnginesConfig = EnginesConfig()
    heartbeat_interval: Annotated[PositiveFloat, Env("GPU_HEARTBEAT_INTERVAL")] = 30
    poll_interval: Annotated[PositiveFloat, Env("GPU_POLL_INTERVAL")] = 2
    log_level: Annotated[LogLevel, Env("GPU_LOG_LEVEL")] = "info"

    @classmethod
    def from_env(cls) -> Self:
        """The settings from the environment and `.env`, with no YAML file."""
        draft = Draft()
        _apply_environment(draft)
        return cls.parse(draft.keys, draft.sources)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a YAML file that loads as these settings."""
        keys = self.model_dump(mode="json", exclude_none=True)
        # An engine's unset keys stay unset, because some of them follow the machine's.
        keys["engines"] = {
            kind: [entry.model_dump(mode="json", exclude_unset=True) for entry in entries]
            for kind, entries in self.engines
        }
        Path(path).write_text(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")

    def engine_keys(self, llm: LLMConfig) -> dict[str, Any]:
        """What an engine is built from: its own keys, and the machine's."""
        machine = self.gpu.model_dump() | self.storage.model_dump(mode="json")
        known = {key: value for key, value in machine.items() if key in LLMConfig.model_fields}
        return known | llm.model_dump(mode="json", exclude_unset=True)


def load_config(path: str | os.PathLike[str] | None = None, *, model: str | None = None) -> WorkerConfig:
    """The settings in force. Key by key: a flag (`model`), the environment, `.env`, the file, the default.

    The rest of `.env`, such as `HF_TOKEN`, is added to this process's environment.
    """
    if path is not None:
        draft = read_yaml(Path(path).expanduser())
    else:
        draft = read_yaml(DEFAULT_FILE) if DEFAULT_FILE.exists() else Draft()
    _apply_environment(draft)
    if model is not None:
        draft.override(("engines", "llm", "model_id"), model, "--model")
    return WorkerConfig.parse(draft.keys, draft.sources)


def _apply_environment(draft: Draft) -> None:
    variables = dict(WorkerConfig.variables())
    dotenv = load_dotenv(keep_back=variables)
    for place, values in ((".env", dotenv), ("the environment", os.environ)):
        for name, path in variables.items():
            value = values.get(name, "").strip()
            if value.lower() not in ("", "null"):
                draft.override(path, value, f"{name} in {place}")
