"""Reads a Llama-shaped checkpoint in the form that the fused blocks take."""

import torch

from gpupool.runtime.llama import LlamaLayer, LlamaShape
from gpupool.runtime.quantized import Weight, join
from gpupool.runtime.weights import ModelWeights


def is_llama_shaped(weights: ModelWeights) -> bool:
    """The family's rare options, other activations and more biases, take the broad path."""
    return (
        weights.spec.family.llama_shaped
        and weights.config.hidden_act == "silu"
        and "model.layers.0.self_attn.o_proj.bias" not in weights
        and "model.layers.0.mlp.down_proj.bias" not in weights
    )


class LlamaReader:
    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights
        config, model = weights.config, weights.skeleton().model
        self.shape = LlamaShape(
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=weights.spec.kv_heads,
            head_dim=weights.spec.head_dim,
            eps=config.rms_norm_eps,
            frequencies=model.rotary_emb.inv_freq,
            rope_scale=model.rotary_emb.attention_scaling,
        )
        # Mistral has one window for all layers. Qwen's attention modules each know their own.
        shared = config.sliding_window if config.model_type == "mistral" else None
        self._windows = [getattr(layer.self_attn, "sliding_window", shared) for layer in model.layers]

    def layer(self, index: int) -> LlamaLayer[Weight]:
        prefix = f"model.layers.{index}."

        def matrix(*names: str) -> Weight:
            return join([self._weights.matrix(f"{prefix}{name}.weight") for name in names])

        def vector(*names: str) -> torch.Tensor:
            return torch.cat([self._weights.read(prefix + name) for name in names]).float()

        def optional(*names: str) -> torch.Tensor | None:
            return vector(*names) if prefix + names[0] in self._weights else None

        return LlamaLayer(
            attention_norm=vector("input_layernorm.weight"),
            qkv=matrix(*(f"self_attn.{part}_proj" for part in "qkv")),
            qkv_bias=optional(*(f"self_attn.{part}_proj.bias" for part in "qkv")),
            query_norm=optional("self_attn.q_norm.weight"),
            key_norm=optional("self_attn.k_norm.weight"),
            window=self._windows[index],
            out=matrix("self_attn.o_proj"),
            mlp_norm=vector("post_attention_layernorm.weight"),
            gate=matrix("mlp.gate_proj"),
            up=matrix("mlp.up_proj"),
            down=matrix("mlp.down_proj"),
        )

    def embedding(self) -> Weight:
        return self._weights.embedding()

    def final_norm(self) -> torch.Tensor:
        return self._weights.read("model.norm.weight").float()

    def output(self) -> Weight | None:
        return self._weights.output()
