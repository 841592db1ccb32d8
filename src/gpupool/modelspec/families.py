"""The model families that run on the paged runtime. Each has a parity test; any other runs whole."""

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
