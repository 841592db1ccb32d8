"""Which of a repository's or a folder's files make up the model."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gpupool.errors import ModelError
from gpupool.modelspec.model_types import ModelType

Listing = Mapping[str, int]  # a file's path in the model, and its bytes

GGUF_ADVICE = "run it on the llamacpp backend, as OWNER/NAME:QUANT, or name the model that it was made from"
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_TEXT_FILES = (
    *_TOKENIZER_FILES,
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)
_MEDIA_FILES = (
    *_TEXT_FILES,
    "*processor_config.json",
    "normalizer.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "model_index.json",
    "scheduler_config.json",
)
_SAFE_WEIGHTS = ("model.safetensors", "diffusion_pytorch_model.safetensors")
_PICKLED_WEIGHTS = ("pytorch_model.bin", "diffusion_pytorch_model.bin")


@dataclass(frozen=True)
class Wanted:
    """A model as its user named it, and what the user allows."""

    name: str
    allow_pickle: bool = False
    allow_code: bool = False
    max_weight_bytes: int | None = None
    kind: ModelType = "llm"

    def files(self, listing: Listing, get: Callable[[str], Path]) -> list[str]:
        """Every file that loading needs, weights last. `get` is asked only for files that list others."""
        self.check_format(listing)
        weights = self.weights(listing, get)
        self.check_size(sum(listing[file] for file in weights))
        patterns = (*(_TEXT_FILES if self.kind == "llm" else _MEDIA_FILES), *["*.py"] * self.allow_code)
        folders = {"", *self._folders(listing, get)}
        return [file for file in listing if any(_matches(file, patterns, each) for each in folders)] + weights

    def weights(self, listing: Listing, get: Callable[[str], Path]) -> list[str]:
        """One copy of the weights: the one that the model's library would choose."""
        chosen = []
        for folder in self._folders(listing, get):
            files = self._weights_in(folder, listing, get)
            if not files and any(_matches(file, _PICKLED_WEIGHTS, folder) for file in listing):
                raise self._unusable(listing, f"{folder}model.safetensors")
            chosen += files
        if not chosen:
            raise self._unusable(listing, "model.safetensors")
        return chosen

    def check_format(self, files: Collection[str]) -> None:
        if self.kind == "image_gen":
            if "model_index.json" not in files:
                raise ModelError(f"{self.name} has no model_index.json: name a model in the diffusers format")
        elif "config.json" not in files and not self._has_modules(files):
            raise self._unusable(files, "config.json")

    def check_size(self, size: int) -> None:
        if self.max_weight_bytes is not None and size > self.max_weight_bytes:
            raise ModelError(
                f"{self.name} is too large: its weights take {spell_bytes(size)}, and there is room for "
                f"{spell_bytes(self.max_weight_bytes)}. Choose a smaller model, free some memory, "
                "or raise gpu.max_memory_gb if it is set"
            )

    def _has_modules(self, files: Collection[str]) -> bool:
        return self.kind in ("embedding", "rerank") and "modules.json" in files

    def _folders(self, listing: Listing, get: Callable[[str], Path]) -> list[str]:
        """Those that hold the model's components, each as a prefix of its files' paths."""
        if self.kind == "image_gen":
            paths = self._read(get("model_index.json"), _components)
        elif self._has_modules(listing):
            paths = self._read(get("modules.json"), lambda modules: [module["path"] for module in modules])
        else:
            return [""]
        return sorted({f"{path}/" if path else "" for path in paths})

    def _weights_in(self, folder: str, listing: Listing, get: Callable[[str], Path]) -> list[str]:
        for name in (*_SAFE_WEIGHTS, *_PICKLED_WEIGHTS * self.allow_pickle):
            stem, _, suffix = name.partition(".")
            for variant in ("", ".fp16", ".bf16") if self.kind == "image_gen" else ("",):
                if (whole := f"{folder}{stem}{variant}.{suffix}") in listing:
                    return [whole]
                if (index := f"{folder}{name}.index{variant}.json") in listing:
                    return self._shards(get(index), folder, listing)
        return []

    def _unusable(self, files: Collection[str], lacking: str) -> ModelError:
        if any(file.lower().endswith(".gguf") for file in files):
            why = f"has only GGUF weights: {GGUF_ADVICE}"
        elif "adapter_config.json" in files:
            why = "is an adapter, not a whole model: merge it into its base model, and name that folder"
        elif lacking != "config.json" and any("pytorch_model.bin" in file for file in files):
            why = "has only pickled weights: name it in the worker's settings, or convert it to safetensors"
        else:
            why = f"has no {lacking}: name a model in the transformers format"
        return ModelError(f"{self.name} {why}")

    def _shards(self, index: Path, folder: str, listing: Listing) -> list[str]:
        shards = self._read(
            index, lambda read: sorted({folder + each for each in read["weight_map"].values()})
        )
        for shard in shards:
            if shard not in listing:
                raise ModelError(f"{self.name} lacks {shard}, which its index lists: get a complete copy")
        return shards

    def _read(self, index: Path, names: Callable[[Any], list[str]]) -> list[str]:
        try:
            return names(json.loads(index.read_bytes()))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelError(f"The index of {self.name} is damaged: replace {index}") from None


def guess_kind(files: Collection[str], config: Mapping[str, Any]) -> ModelType:
    classes = str(config.get("architectures"))
    if "model_index.json" in files:
        return "image_gen"
    if config.get("model_type") == "whisper":
        return "whisper"
    if "ForSequenceClassification" in classes:
        return "rerank"
    if "modules.json" in files or re.search(r"(?<!Head)Model'|ForMaskedLM", classes):
        return "embedding"
    return "vision" if "vision_config" in config else "llm"


def list_folder(folder: Path) -> Listing:
    """Its files, and those of the folders in it."""
    paths = {
        file.relative_to(folder).as_posix(): file for file in (*folder.iterdir(), *folder.glob("[!.]*/*"))
    }
    return {path: file.stat().st_size for path, file in paths.items() if os.path.isfile(file)}  # noqa: PTH113


def has_tokenizer(listing: Listing) -> bool:
    return any(_matches(file, _TOKENIZER_FILES) for file in listing if file != "tokenizer_config.json")


def spell_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"


def _components(pipeline: Mapping[str, Any]) -> list[str]:
    """Each is given as its library and class, which are null if the pipeline goes without it."""
    return [name for name, value in pipeline.items() if isinstance(value, list) and all(value)]


def _matches(file: str, patterns: tuple[str, ...], folder: str = "") -> bool:
    name = file.removeprefix(folder)
    return file.startswith(folder) and "/" not in name and any(fnmatchcase(name, each) for each in patterns)
