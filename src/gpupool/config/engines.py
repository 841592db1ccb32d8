"""The keys of each kind of engine."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from gpupool.config.section import AnyCase, Env, Folder, Section
from gpupool.modelspec.quantization import Quantization

DEFAULT_ENGINE_CONFIGS: dict[str, dict[str, Any]] = {
    "llm": {"model_id": "Qwen/Qwen2.5-7B-Instruct", "max_new_tokens": 2048, "temperature": 0.7},
}

_BACKEND_ALIASES = {"transformers": "native", "vllm_async": "vllm"}
_MACHINE_KEYS = {"device_id": "gpu", "max_memory_gb": "gpu", "models_dir": "storage"}


def _backend_name(value: object) -> object:
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("llm_")
    return _BACKEND_ALIASES.get(name, name)


Backend = Annotated[
    Literal["native", "vllm", "sglang", "llamacpp", "openai", "auto"], BeforeValidator(_backend_name)
]


class LLMConfig(Section):
    model_id: Annotated[str | None, Env("GPU_LLM_MODEL")] = None  # a hub id or a folder
    alias: str | None = None
    revision: str | None = None
    backend: Backend = "native"
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    quantization: Annotated[Quantization | None, AnyCase] = None  # None: as the checkpoint is
    threads: PositiveInt | None = None
    trust_remote_code: bool = False
    enable_cpu_offload: bool = True
    max_new_tokens: PositiveInt | None = None  # None: the owner set no cap
    temperature: NonNegativeFloat = DEFAULT_ENGINE_CONFIGS["llm"]["temperature"]
    context: PositiveInt = 32768  # tokens, clamped to the model's own
    kv_cache_gb: PositiveFloat | None = None

    # Of the machine. A worker fills these in from its `gpu` and `storage` sections.
    device_id: NonNegativeInt = 0
    max_memory_gb: PositiveFloat | None = None
    models_dir: Folder | None = None


class EnginesConfig(Section):
    llm: list[LLMConfig] = []  # noqa: RUF012 (pydantic copies it)

    @field_validator("*", mode="before")
    @classmethod
    def _one_or_several(cls, entries: object) -> object:
        return entries if isinstance(entries, list | tuple) else [entries]

    @field_validator("*")
    @classmethod
    def _check_entries(cls, entries: list[LLMConfig]) -> list[LLMConfig]:
        names: set[str] = set()
        for entry in entries:
            for key in _MACHINE_KEYS.keys() & entry.model_fields_set:
                raise ValueError(f"{key} is a setting of the machine: move it under `{_MACHINE_KEYS[key]}`")
            if len(entries) > 1 and entry.model_id is None:
                raise ValueError("each of several entries needs a model_id")
            name = entry.alias or entry.model_id or ""
            if name.casefold() in names:
                raise ValueError(f"two entries are called {name}: give each its own alias")
            names.add(name.casefold())
        return entries
