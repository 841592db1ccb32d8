"""The model families that run on the paged runtime. Each has a parity test; any other runs whole."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """Where transformers keeps a family's parts."""

    base: str = "model"
    layers: str = "layers"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    llama_shaped: bool = False  # the fused blocks can run it


FAMILIES = {
    "llama": Family(llama_shaped=True),
    "mistral": Family(llama_shaped=True),
    "qwen2": Family(llama_shaped=True),
    "qwen3": Family(llama_shaped=True),
    "qwen3_moe": Family(),
    "phi3": Family(),
    "gemma2": Family(),
    "gemma3_text": Family(),
    "granite": Family(),
    "gpt_oss": Family(),
    "gpt2": Family(base="transformer", layers="h", embedding="wte", final_norm="ln_f"),
}

# Models that also take pictures, and whose `text_config` is a model of one of those families.
TEXT_INSIDE = {"gemma3"}

_TEXT_PREFIX = re.compile(r"(?:model\.)?language_model\.(?:model\.)?")


def text_name(name: str) -> str | None:
    """What the text model alone calls a tensor of such a checkpoint. None for those that read pictures."""
    inner = name[match.end() :] if (match := _TEXT_PREFIX.match(name)) else name
    if inner.startswith("lm_head."):
        return inner
    return f"model.{inner}" if match else None
