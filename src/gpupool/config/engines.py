"""The keys of each kind of engine."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from gpupool.config.backends import LlamaCppConfig, SGLangConfig, VLLMConfig
from gpupool.config.section import AnyCase, ConfigError, Env, Folder, Secret, Section
from gpupool.modelspec.quantization import Quantization

DEFAULT_ENGINE_CONFIGS: dict[str, dict[str, Any]] = {
    "llm": {"model_id": "Qwen/Qwen2.5-7B-Instruct", "max_new_tokens": 2048, "temperature": 0.7},
    "vision": {"model_id": "Qwen/Qwen2.5-VL-7B-Instruct", "max_new_tokens": 1024, "temperature": 0.7},
    "image_gen": {"model_id": "Tongyi-MAI/Z-Image-Turbo"},
    "whisper": {"model_id": "openai/whisper-large-v3"},
    "embedding": {"model_id": "BAAI/bge-large-zh-v1.5"},
    "rerank": {"model_id": "BAAI/bge-reranker-v2-m3"},
}

# What a worker tells each engine of its machine, and where the owner sets it.
MACHINE_KEYS = {
    "device_id": "move it under `gpu`",
    "max_memory_gb": "move it under `gpu`",
    "models_dir": "move it under `storage`",
    "max_storage_gb": "write it as `max_gb` under `storage`",
    "storage_ledger": "remove it, since the worker keeps it in its data folder",
    "pool_model": "remove it, since the worker sets it",
}
_BACKEND_ALIASES = {"transformers": "native", "vllm_async": "vllm"}


def _backend_name(value: object) -> object:
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("llm_")
    return _BACKEND_ALIASES.get(name, name)


def _layer_range(written: str) -> str:
    match = re.fullmatch(r"(\d{1,6}) *: *(\d{1,6})", written)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(
            f"write the first layer and the one after the last, as in 10:20, not {written!r:.60}"
        )
    return f"{int(match[1])}:{int(match[2])}"


def _draft_length(written: object) -> object:
    text = str(written).strip().lower()
    if text != "auto" and not text.isdecimal():
        raise ValueError(f"write auto, or a number of tokens, not {written!r:.60}")
    return text


def _native_quantization(name: str | None) -> Quantization | None:
    known: tuple[Quantization, ...] = get_args(Quantization)
    if name is None or name in known:
        return name
    elsewhere = " (the vllm and sglang backends have it)" if name == "fp8" else ""
    raise ConfigError(
        f"the native backend has no {name!r:.60} quantization{elsewhere}. "
        f"Use {', '.join(known)}, or leave it unset"
    )


Backend = Annotated[
    Literal["native", "vllm", "sglang", "llamacpp", "openai", "auto"], BeforeValidator(_backend_name)
]


class EngineConfig(Section):
    """The keys of any engine."""

    model_id: str | None = None  # a hub id or a folder
    alias: str | None = None
    revision: str | None = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    threads: PositiveInt | None = None
    trust_remote_code: bool = False
    idle_unload_seconds: NonNegativeFloat | None = None
    enable_cpu_offload: bool = True

    # The MACHINE_KEYS.
    device_id: NonNegativeInt = 0
    max_memory_gb: PositiveFloat | None = None
    models_dir: Folder | None = None
    max_storage_gb: PositiveFloat | None = None
    storage_ledger: Folder | None = None  # the data folder, where gpupool lists its own downloads
    pool_model: bool = False  # the admin added it: safetensors only, and never its own code


class _TextConfig(EngineConfig):
    max_new_tokens: PositiveInt | None = None  # None: the owner set no cap
    temperature: NonNegativeFloat = DEFAULT_ENGINE_CONFIGS["llm"]["temperature"]
    context: PositiveInt = 32768  # tokens, clamped to the model's own


class LLMConfig(_TextConfig):
    model_id: Annotated[str | None, Env("GPU_LLM_MODEL")] = None
    backend: Backend = "native"
    quantization: Annotated[str | None, AnyCase] = None  # None: as the checkpoint is
    kv_cache_gb: PositiveFloat | None = None
    kv_ram_gb: NonNegativeFloat | None = None  # None: some beside a card, and none on a CPU
    kv_disk_gb: NonNegativeFloat = 0
    layers: Annotated[str, AfterValidator(_layer_range)] | None = None
    draft_model_id: str | None = None
    draft_revision: str | None = None
    draft_tokens: Annotated[int | Literal["auto"], BeforeValidator(_draft_length)] = "auto"
    executable: str | None = None
    server_url: str | None = None
    api_key: Secret = None
    images: bool = False  # the model on another server takes them
    vllm: VLLMConfig = VLLMConfig()
    sglang: SGLangConfig = SGLangConfig()
    llamacpp: LlamaCppConfig = LlamaCppConfig()

    @property
    def layer_range(self) -> range | None:
        return range(*map(int, self.layers.split(":"))) if self.layers else None

    @property
    def draft(self) -> str | None:
        """The draft model, if this engine runs one. A stage leaves that to its head."""
        is_stage = self.layer_range is not None and self.layer_range.start > 0
        return self.draft_model_id if self.draft_tokens and not is_stage else None

    @property
    def native_quantization(self) -> Quantization | None:
        """Raises `ConfigError` for a kind that only another backend could know."""
        return _native_quantization(self.quantization)

    @field_validator("quantization")
    @classmethod
    def _check_quantization(cls, name: str | None, given: ValidationInfo) -> str | None:
        return _native_quantization(name) if given.data.get("backend") == "native" else name


class VisionConfig(_TextConfig):
    model_id: Annotated[str | None, Env("GPU_VISION_MODEL")] = None


class ImageGenConfig(EngineConfig):
    model_id: Annotated[str | None, Env("GPU_IMAGE_MODEL")] = None
    default_steps: PositiveInt | None = None  # None, here and below: what suits the model
    default_width: PositiveInt | None = None
    default_height: PositiveInt | None = None


class WhisperConfig(EngineConfig):
    model_id: Annotated[str | None, Env("GPU_WHISPER_MODEL")] = None


class EmbeddingConfig(EngineConfig):
    model_id: Annotated[str | None, Env("GPU_EMBEDDING_MODEL")] = None


class RerankConfig(EngineConfig):
    model_id: Annotated[str | None, Env("GPU_RERANK_MODEL")] = None


class EnginesConfig(Section):
    llm: list[LLMConfig] = Field(default_factory=list)
    vision: list[VisionConfig] = Field(default_factory=list)
    image_gen: list[ImageGenConfig] = Field(default_factory=list)
    whisper: list[WhisperConfig] = Field(default_factory=list)
    embedding: list[EmbeddingConfig] = Field(default_factory=list)
    rerank: list[RerankConfig] = Field(default_factory=list)

    @classmethod
    def entry(cls, kind: str, keys: Mapping[str, Any]) -> EngineConfig:
        """The keys of one engine of that type, checked."""
        section: type[EngineConfig] = get_args(cls.model_fields[kind].annotation)[0]
        return section.parse(keys)

    @field_validator("*", mode="before")
    @classmethod
    def _one_or_several(cls, entries: object) -> object:
        return entries if isinstance(entries, list | tuple) else [entries]

    @field_validator("*")
    @classmethod
    def _check_entries(cls, entries: list[EngineConfig]) -> list[EngineConfig]:
        names: set[str] = set()
        for entry in entries:
            for key in MACHINE_KEYS.keys() & entry.model_fields_set:
                raise ValueError(f"{key} is a setting of the machine: {MACHINE_KEYS[key]}")
            if len(entries) > 1 and entry.model_id is None:
                raise ValueError("each of several entries needs a model_id")
            name = entry.alias or entry.model_id or ""
            if name.casefold() in names:
                raise ValueError(f"two entries are called {name}: give each its own alias")
            names.add(name.casefold())
        return entries
