"""The models that a worker's settings name, and the types for which they leave the choice to it."""

from typing import Any, NamedTuple, cast

from gpupool.config import ConfigError, EngineConfig, WorkerConfig
from gpupool.protocol.media import ModelType


class Named(NamedTuple):
    kind: ModelType
    keys: dict[str, Any]


def named_models(config: WorkerConfig) -> list[Named]:
    return [
        Named(cast(ModelType, kind), config.engine_keys(entry))
        for kind, entries in config.engines
        for entry in entries
        if entry.model_id and config.serves(kind)
    ]


def open_choices(config: WorkerConfig, chat: bool) -> list[Named]:
    """The types that get a default model, with their keys. `chat` asks for one even if no setting does.

    A worker that names other models takes none of the pool's, so each type that it offers needs its own.
    """
    named = {each.kind for each in named_models(config)}
    asked = config.types if named else [*(config.supported_types or ()), *["llm"] * chat]
    choices = []
    for kind, entries in config.engines:
        if kind not in named and config.serves(kind):
            keys = config.engine_keys(entries[0] if entries else EngineConfig())
            if keys.get("layers"):
                raise ConfigError("engines.llm.layers needs a model_id: say which model's layers they are")
            if keys.get("server_url") or keys.get("sglang", {}).get("use_server_mode"):
                raise ConfigError("engines.llm.server_url needs a model_id: say which model that server runs")
            if kind in asked:
                choices.append(Named(cast(ModelType, kind), keys))
    return choices
