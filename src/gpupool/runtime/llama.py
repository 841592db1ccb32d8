"""The weights of a Llama-shaped model, as the fused blocks take them."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

# The type of a matrix: a tensor, or for a block that takes them, a quantised one too.
M = TypeVar("M", covariant=True)


@dataclass(frozen=True)
class LlamaShape:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float  # of every RMS norm
    # Rope turns the pair (i, i + head_dim / 2) by the float32 product position * frequencies[i].
    frequencies: torch.Tensor  # float32 [head_dim / 2]
    rope_scale: float  # multiplies the cosines and sines


@dataclass(frozen=True)
class LlamaLayer(Generic[M]):
    """h += out(attention(rope(qkv(norm(h))))); h += down(silu(gate(norm(h))) * up(norm(h))).

    Matrices are [outputs, inputs], in the stored dtype. Vectors are float32.
    """

    attention_norm: torch.Tensor
    qkv: M  # query, key and value rows, in that order
    qkv_bias: torch.Tensor | None
    query_norm: torch.Tensor | None  # [head_dim]: an RMS norm over each head, before rope
    key_norm: torch.Tensor | None
    window: int | None  # a token sees this many positions, its own among them
    out: M
    mlp_norm: torch.Tensor
    gate: M
    up: M
    down: M


class LlamaWeights(Protocol[M]):
    """Reads tensors on each call and keeps none, so that a block can hold them in its own form."""

    @property
    def shape(self) -> LlamaShape: ...

    def layer(self, index: int) -> LlamaLayer[M]: ...

    def embedding(self) -> M: ...

    def final_norm(self) -> torch.Tensor: ...

    def output(self) -> M | None:
        """None where the output layer is the embedding."""
