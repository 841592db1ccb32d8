"""The shape and size of a model of a known family."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpupool.modelspec.families import FAMILIES, Family
from gpupool.modelspec.quantization import (
    GRIDS,
    OUTPUT_GRID,
    Quantization,
    checkpoint_quantization,
    loaded_shapes,
    tensor_bytes,
)


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    layers: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int  # tokens
    tied: bool  # the output layer is the embedding
    layer_bytes: tuple[int, ...]
    head_bytes: int  # all that is outside the layers

    def weight_bytes(self, layers: range) -> int:
        """What a shard holds, once loaded."""
        head = self.head_bytes if layers.start == 0 else 0
        return head + sum(self.layer_bytes[layers.start : layers.stop])


def why_not_paged(config: Mapping[str, Any]) -> str | None:
    """The reason that a model must run whole through transformers, if there is one."""
    if config.get("model_type") not in FAMILIES:
        return f"the {config.get('model_type')} family has no paged path"
    if config.get("quantization_config") and not checkpoint_quantization(config):
        return "its weights are quantised, and not as 4-bit AWQ or GPTQ"
    if config.get("use_bidirectional_attention") or config.get("add_cross_attention"):
        return "its attention is not causal"
    return None


def describe_model(
    config: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    width: int,
    quantization: Quantization | None = None,
) -> ModelSpec:
    """From a config with its defaults filled in, the tensors' shapes, and the bytes in a weight."""
    family = FAMILIES[config["model_type"]]
    layers = config.get("num_hidden_layers") or config["n_layer"]
    heads = config.get("num_attention_heads") or config["n_head"]
    hidden = config.get("hidden_size") or config["n_embd"]
    tied = bool(config.get("tie_word_embeddings"))

    grid = GRIDS.get(quantization or "")
    output = f"{family.embedding}.weight" if tied else "lm_head.weight"
    if tied:  # a checkpoint may hold it under either name, or both
        shapes = {n: shape for n, shape in shapes.items() if not n.endswith((output, "lm_head.weight"))}
        shapes[output] = (config["vocab_size"], hidden)
    layer_bytes, head_bytes = [0] * layers, 0
    for name, shape in loaded_shapes(config, shapes).items():
        if (layer := family.layer_of(name)) is not None:
            if layer < layers:
                layer_bytes[layer] += tensor_bytes(name, shape, width, grid)
        else:
            head_bytes += tensor_bytes(
                name, shape, width, OUTPUT_GRID if grid and name.endswith(output) else None
            )

    return ModelSpec(
        family=family,
        layers=layers,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or hidden // heads,
        vocabulary=config["vocab_size"],
        context=_steady_context(config),
        tied=tied,
        layer_bytes=tuple(layer_bytes),
        head_bytes=head_bytes,
    )


def _steady_context(config: Mapping[str, Any]) -> int:
    """The longest sequence whose rope frequencies do not depend on its length, or on its neighbours'.

    Dynamic rope changes past the model's own length, and longrope past its original length.
    """
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    stated = int(config.get("max_position_embeddings") or config["n_positions"])
    if rope.get("rope_type") == "yarn":  # Qwen's way to a longer context leaves the stated one as it is
        return max(stated, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    return stated
