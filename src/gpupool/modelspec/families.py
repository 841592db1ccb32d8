"""The model families that run on the paged runtime. Each has a parity test; any other runs whole."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    """Where transformers keeps a family's parts."""

    base: str = "model"
    layers: str = "layers"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    llama_shaped: bool = False  # the fused blocks can run it
    # What transformers assumes where config.json is silent, for those who size a model without it.
    defaults: Mapping[str, int] = field(default_factory=dict, compare=False)

    def layer_of(self, tensor: str) -> int | None:
        """None for a tensor outside the layers."""
        match = re.match(rf"(?:{self.base}\.)?{self.layers}\.(\d+)\.", tensor)
        return int(match[1]) if match else None


def _defaults(heads: int, kv_heads: int, context: int, **more: int) -> dict[str, int]:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | {"max_position_embeddings": context} | more


_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
FAMILIES = {
    "llama": Family(llama_shaped=True, defaults=_defaults(32, 0, 2048)),
    "mistral": Family(llama_shaped=True, defaults=_defaults(32, 8, 131072)),
    "qwen2": Family(llama_shaped=True, defaults=_defaults(32, 32, 32768)),
    "qwen3": Family(llama_shaped=True, defaults=_defaults(32, 32, 32768, head_dim=128)),
    "qwen3_moe": Family(defaults=_defaults(32, 4, 32768)),
    "phi3": Family(defaults=_defaults(32, 0, 4096)),
    "gemma2": Family(defaults=_defaults(8, 4, 8192, vocab_size=256000, **_GEMMA)),
    "gemma3_text": Family(defaults=_defaults(8, 4, 131072, vocab_size=262208, **_GEMMA)),
    "granite": Family(defaults=_defaults(32, 0, 2048)),
    "gpt_oss": Family(defaults=_defaults(64, 8, 131072, head_dim=64)),
    "gpt2": Family(
        base="transformer",
        layers="h",
        embedding="wte",
        final_norm="ln_f",
        defaults={"n_positions": 1024, "tie_word_embeddings": True},
    ),
}

# Models that also take pictures, and whose `text_config` is a model of one of those families.
TEXT_INSIDE = {"gemma3"}
OUTER_SETTINGS = ("quantization_config", "tie_word_embeddings")  # stated beside a text_config, not in it

_TEXT_PREFIX = re.compile(r"(?:model\.)?language_model\.(?:model\.)?")


def text_name(name: str) -> str | None:
    """What the text model alone calls a tensor of such a checkpoint. None for those that read pictures."""
    inner = name[match.end() :] if (match := _TEXT_PREFIX.match(name)) else name
    if inner.startswith("lm_head."):
        return inner
    return f"model.{inner}" if match else None
