"""Which of a repository's or a folder's files make up the model."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from gpupool.errors import ModelError

Listing = Mapping[str, int]  # a file's path in the model, and its bytes

GGUF_ADVICE = "name the model that it was made from, which has safetensors weights"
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


@dataclass(frozen=True)
class Wanted:
    """A model as its user named it, and what the user allows."""

    name: str
    allow_pickle: bool = False
    allow_code: bool = False
    max_weight_bytes: int | None = None

    def files(self, listing: Listing, get: Callable[[str], Path]) -> list[str]:
        """Every file that loading needs, weights last. `get` is asked only for an index of shards."""
        self.check_format(listing)
        weights = self.weights(listing, get)
        size = sum(listing[file] for file in weights)
        if self.max_weight_bytes is not None and size > self.max_weight_bytes:
            raise ModelError(
                f"{self.name} is too large: its weights take {spell_bytes(size)}, and there is room for "
                f"{spell_bytes(self.max_weight_bytes)}. Choose a smaller model, free some memory, "
                "or raise gpu.max_memory_gb if it is set"
            )
        patterns = (*_TEXT_FILES, "*.py") if self.allow_code else _TEXT_FILES
        return [file for file in listing if _matches(file, patterns)] + weights

    def weights(self, listing: Listing, get: Callable[[str], Path]) -> list[str]:
        """One copy of the weights: the one that transformers would choose."""
        for whole in ["model.safetensors"] + ["pytorch_model.bin"] * self.allow_pickle:
            if whole in listing:
                return [whole]
            if (index := f"{whole}.index.json") in listing:
                return self._shards(get(index), listing)
        raise self._unusable(listing, "model.safetensors")

    def check_format(self, files: Collection[str]) -> None:
        if "config.json" not in files:
            raise self._unusable(files, "config.json")

    def _unusable(self, files: Collection[str], lacking: str) -> ModelError:
        if any(file.lower().endswith(".gguf") for file in files):
            why = f"has only GGUF weights, which gpupool cannot load: {GGUF_ADVICE}"
        elif "adapter_config.json" in files:
            why = "is an adapter, not a whole model: merge it into its base model, and name that folder"
        elif "config.json" in files and any(file.startswith("pytorch_model.bin") for file in files):
            why = "has only pickled weights: name it in the worker's settings, or convert it to safetensors"
        else:
            why = f"has no {lacking}: name a model in the transformers format"
        return ModelError(f"{self.name} {why}")

    def _shards(self, index: Path, listing: Listing) -> list[str]:
        try:
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelError(f"The index of {self.name} is damaged: replace {index}") from None
        for shard in shards:
            if shard not in listing:
                raise ModelError(f"{self.name} lacks {shard}, which its index lists: get a complete copy")
        return shards


def list_folder(folder: Path) -> Listing:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}


def has_tokenizer(listing: Listing) -> bool:
    return any(_matches(file, _TOKENIZER_FILES) for file in listing if file != "tokenizer_config.json")


def spell_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return "/" not in file and any(fnmatchcase(file, pattern) for pattern in patterns)
