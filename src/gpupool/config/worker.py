"""A worker's settings."""

import os
import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

import yaml
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from gpupool.config.engines import EngineConfig, EnginesConfig
from gpupool.config.load_control import LoadControlConfig, TimeZone
from gpupool.config.section import AnyCase, Env, Folder, Port, Secret, Section
from gpupool.config.sources import Draft
from gpupool.modelspec.model_types import ModelType


def _words(value: object) -> object:
    return re.findall(r"[^\s,\uff0c]+", value) if isinstance(value, str) else value


def _cards(written: object) -> object:
    words = _words(written)
    cards = [str(word).lower() for word in (words if isinstance(words, list | tuple) else [words])]
    if cards == ["all"]:
        return "all"
    if not cards or not all(card.isdecimal() for card in cards):
        raise ValueError(f"write an integer from 0, a list of them, or all, not {written!r:.60}")
    numbers = list(dict.fromkeys(map(int, cards)))
    return numbers if len(numbers) > 1 or isinstance(written, list | tuple) else numbers[0]


Cards = Annotated[int | list[int] | Literal["all"], BeforeValidator(_cards)]
TaskTypes = Annotated[list[Annotated[ModelType, AnyCase]], Field(min_length=1), BeforeValidator(_words)]
Label = Annotated[str, Field(max_length=128)]  # the most that a server accepts
LogLevel = Annotated[Literal["debug", "info", "warning", "error", "critical"], AnyCase]


class ServerConfig(Section):
    url: Annotated[str, Env("GPU_SERVER_URL")] = "http://localhost:8000"
    timeout: Annotated[PositiveFloat, Env("GPU_SERVER_TIMEOUT")] = 30
    verify_ssl: Annotated[bool, Env("GPU_SERVER_VERIFY_SSL")] = True


class GPUConfig(Section):
    device_id: Annotated[Cards, Env("GPU_DEVICE_ID")] = 0
    max_memory_gb: Annotated[PositiveFloat | None, Env("GPU_MAX_MEMORY_GB")] = None
    enable_cpu_offload: Annotated[bool, Env("GPU_ENABLE_CPU_OFFLOAD")] = True

    # Older files hold these. What the worker detects counts instead.
    model: str | None = None
    memory_gb: NonNegativeFloat | None = None
    count: NonNegativeInt | None = None

    @property
    def cards(self) -> list[int] | None:
        """Those that are lent. None means all."""
        if self.device_id == "all":
            return None
        return self.device_id if isinstance(self.device_id, list) else [self.device_id]

    @property
    def card(self) -> int:
        """The first of them."""
        return self.cards[0] if self.cards else 0


class DirectConfig(Section):
    enabled: Annotated[bool, Env("GPU_DIRECT_ENABLED")] = False
    host: Annotated[str, Env("GPU_DIRECT_HOST")] = "127.0.0.1"
    port: Annotated[Port, Env("GPU_DIRECT_PORT")] = 8080
    public_url: Annotated[str | None, Env("GPU_DIRECT_PUBLIC_URL")] = None
    api_key: Annotated[Secret, Env("GPU_DIRECT_API_KEY")] = None


class PeerConfig(Section):
    enabled: Annotated[bool, Env("GPU_PEER_ENABLED")] = True
    host: Annotated[str | None, Env("GPU_PEER_HOST")] = None
    port: Annotated[Port | None, Env("GPU_PEER_PORT")] = None


class StorageConfig(Section):
    models_dir: Annotated[Folder | None, Env("GPU_MODELS_DIR")] = None  # None: the Hugging Face cache
    max_gb: Annotated[PositiveFloat | None, Env("GPU_MAX_STORAGE_GB")] = None


class WorkerConfig(Section):
    worker_id: Annotated[str | None, Env("GPU_WORKER_ID")] = None
    token: Annotated[Secret, Env("GPU_WORKER_TOKEN")] = None
    name: Annotated[Label, Env("GPU_WORKER_NAME")] = Field(default_factory=socket.gethostname)
    region: Annotated[Label, Env("GPU_REGION")] = "asia-east"
    country: Annotated[str | None, Env("GPU_COUNTRY")] = None
    city: Annotated[str | None, Env("GPU_CITY")] = None
    timezone: Annotated[TimeZone | None, Env("GPU_TIMEZONE")] = None
    server: ServerConfig = ServerConfig()
    gpu: GPUConfig = GPUConfig()
    direct: DirectConfig = DirectConfig()
    peer: PeerConfig = PeerConfig()
    storage: StorageConfig = StorageConfig()
    load_control: LoadControlConfig = LoadControlConfig()
    supported_types: Annotated[TaskTypes | None, Env("GPU_SUPPORTED_TYPES")] = None
    engines: EnginesConfig = EnginesConfig()
    heartbeat_interval: Annotated[PositiveFloat, Env("GPU_HEARTBEAT_INTERVAL")] = 30
    poll_interval: Annotated[PositiveFloat, Env("GPU_POLL_INTERVAL")] = 2
    log_level: Annotated[LogLevel, Env("GPU_LOG_LEVEL")] = "info"
    log_format: Annotated[Literal["text", "json"], AnyCase, Env("GPU_LOG_FORMAT")] = "text"

    @classmethod
    def from_env(cls) -> Self:
        """The settings from the environment and `.env`, with no YAML file."""
        draft = Draft()
        draft.apply_environment(dict(cls.variables()))
        return cls.parse(draft.keys, draft.sources)

    @property
    def zone(self) -> ZoneInfo | None:
        """None is the machine's own, as `datetime.astimezone` takes it."""
        return ZoneInfo(self.timezone) if self.timezone else None

    @property
    def types(self) -> list[str]:
        """The task types that the owner offers: `supported_types`, else those under `engines`, else all."""
        named = [kind for kind, entries in self.engines if entries]
        return [*(self.supported_types or named or EnginesConfig.model_fields)]

    def serves(self, kind: str) -> bool:
        return kind in self.types

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a YAML file that loads as these settings. It may hold secrets, so a new one is private."""
        keys = self.model_dump(mode="json", exclude_none=True)
        # Here unset keys stay unset, because their defaults follow the machine's keys or its enrolment.
        keys["peer"] = self.peer.model_dump(mode="json", exclude_unset=True)
        keys["engines"] = {
            kind: [entry.model_dump(mode="json", exclude_unset=True) for entry in entries]
            for kind, entries in self.engines
            if entries
        }
        Path(path).touch(mode=0o600)
        Path(path).write_text(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")

    def engine_keys(self, engine: EngineConfig) -> dict[str, Any]:
        """What an engine is built from: its own keys, and the machine's."""
        return self.machine_keys() | engine.model_dump(mode="json", exclude_unset=True)

    def machine_keys(self) -> dict[str, Any]:
        return {
            "device_id": self.gpu.card,
            "max_memory_gb": self.gpu.max_memory_gb,
            "enable_cpu_offload": self.gpu.enable_cpu_offload,
            "models_dir": self.storage.models_dir and str(self.storage.models_dir),
            "max_storage_gb": self.storage.max_gb,
        }
