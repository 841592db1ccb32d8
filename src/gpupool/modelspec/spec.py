"""The shape and size of a model of a known family."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpupool.modelspec.families import FAMILIES, Family


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    layers: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int  # tokens
    tied: bool  # the output layer is the embedding
    layer_parameters: tuple[int, ...]
    head_parameters: int  # all that is outside the layers

    def parameters(self, layers: range) -> int:
        """How many a shard holds."""
        head = self.head_parameters if layers.start == 0 else 0
        return head + sum(self.layer_parameters[layers.start : layers.stop])


def why_not_paged(config: Mapping[str, Any]) -> str | None:
    """The reason that a model must run whole through transformers, if there is one."""
    if config.get("model_type") not in FAMILIES:
        return f"the {config.get('model_type')} family has no paged path"
    if config.get("quantization_config"):
        return "its weights are quantised"
    if config.get("use_bidirectional_attention") or config.get("add_cross_attention"):
        return "its attention is not causal"
    return None


def describe_model(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> ModelSpec:
    """From a config with its defaults filled in, and the shapes of the checkpoint's tensors."""
    family = FAMILIES[config["model_type"]]
    layers = config.get("num_hidden_layers") or config["n_layer"]
    heads = config.get("num_attention_heads") or config["n_head"]
    hidden = config.get("hidden_size") or config["n_embd"]
    tied = bool(config.get("tie_word_embeddings"))

    in_layer = re.compile(rf"(?:{family.base}\.)?{family.layers}\.(\d+)\.")
    layer_parameters, head_parameters = [0] * layers, 0
    for name, shape in shapes.items():
        if match := in_layer.match(name):
            if int(match[1]) < layers:
                layer_parameters[int(match[1])] += math.prod(shape)
        elif not (tied and name == "lm_head.weight"):
            head_parameters += math.prod(shape)

    return ModelSpec(
        family=family,
        layers=layers,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or hidden // heads,
        vocabulary=config["vocab_size"],
        context=_steady_context(config),
        tied=tied,
        layer_parameters=tuple(layer_parameters),
        head_parameters=head_parameters,
    )


def _steady_context(config: Mapping[str, Any]) -> int:
    """The longest sequence whose rope frequencies do not depend on its length, or on its neighbours'.

    Dynamic rope changes past the model's own length, and longrope past its original length.
    """
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(config.get("max_position_embeddings") or config["n_positions"])
