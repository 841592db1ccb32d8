"""Whisper's layers, for inference alone: projections are fused, and caches are allocated once."""

from collections.abc import Callable

import torch
from torch.nn import functional
from transformers import WhisperConfig, WhisperFeatureExtractor

from gpupool.engines.speech.audio import RATE, Samples
from gpupool.errors import ModelError
from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.modules import Matrix, MatrixFactory


class Weights:
    """Reads a checkpoint. Matrices are kept as `stored`, and everything is computed in `dtype`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        matrix: MatrixFactory,
        stored: torch.dtype,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.dtype, self.device = dtype, device
        self._checkpoint, self._matrix, self._stored = checkpoint, matrix, stored

    def tensor(self, name: str) -> torch.Tensor:
        return self._read(name).to(self.device, self.dtype)

    def matrix(self, *names: str) -> Matrix:
        """These layers as one, whose outputs are theirs end to end."""
        weights = [self._read(f"{name}.weight").flatten(1) for name in names]
        biases = [
            self._read(f"{name}.bias").float()
            if f"model.{name}.bias" in self._checkpoint.shapes
            else torch.zeros(len(weight))
            for name, weight in zip(names, weights, strict=True)
        ]
        return self._matrix(torch.cat(weights).to(self._stored), torch.cat(biases))

    def _read(self, name: str) -> torch.Tensor:
        if f"model.{name}" not in self._checkpoint.shapes:
            raise ModelError(f"The weights in {self._checkpoint.folder} lack {name}. Download them again.")
        return self._checkpoint.read(f"model.{name}")


class _Norm:
    def __init__(self, weights: Weights, name: str) -> None:
        self._weight, self._bias = weights.tensor(f"{name}.weight"), weights.tensor(f"{name}.bias")

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias)


class _Layer:
    """An encoder's layer, and what a decoder's shares with it. States are [rows, positions, width]."""

    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self._heads = heads
        self._norm = _Norm(weights, f"{name}.self_attn_layer_norm")
        self._qkv = weights.matrix(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self._out = weights.matrix(f"{name}.self_attn.out_proj")
        self._mlp_norm = _Norm(weights, f"{name}.final_layer_norm")
        self._up, self._down = weights.matrix(f"{name}.fc1"), weights.matrix(f"{name}.fc2")

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self._by_head(self._qkv(self._norm(x)), 3)
        return self._mlp(x.add_(self._out(_attend(query, key, value))))

    def _mlp(self, x: torch.Tensor) -> torch.Tensor:
        return x.add_(self._down(torch.ops.aten.gelu_(self._up(self._mlp_norm(x)))))

    def _by_head(self, x: torch.Tensor, parts: int) -> torch.Tensor:
        """To [parts, rows, heads, positions, head size]."""
        return torch.unflatten(x, 2, (parts, self._heads, -1)).permute(2, 0, 3, 1, 4)


class _DecoderLayer(_Layer):
    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        super().__init__(weights, name, heads)
        self._sound_norm = _Norm(weights, f"{name}.encoder_attn_layer_norm")
        self._sound_query = weights.matrix(f"{name}.encoder_attn.q_proj")
        self._sound_kv = weights.matrix(f"{name}.encoder_attn.k_proj", f"{name}.encoder_attn.v_proj")
        self._sound_out = weights.matrix(f"{name}.encoder_attn.out_proj")

    def keys_and_values(self, encoded: torch.Tensor) -> torch.Tensor:
        return self._by_head(self._sound_kv(encoded), 2)

    def decode(self, x: torch.Tensor, text: torch.Tensor, sound: torch.Tensor) -> torch.Tensor:
        """`text` ends with the positions of `x`, whose keys and values are written there."""
        qkv, new = self._by_head(self._qkv(self._norm(x)), 3), x.shape[1]
        text[:, :, :, -new:] = qkv[1:]
        x.add_(self._out(_attend(qkv[0], text[0], text[1], causal=new > 1)))
        query = self._by_head(self._sound_query(self._sound_norm(x)), 1)[0]
        return self._mlp(x.add_(self._sound_out(_attend(query, sound[0], sound[1]))))


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> torch.Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


class Cache:
    """The keys and values of a batch. Both are [layers, 2, rows, heads, positions, head size]."""

    def __init__(self, network: "Whisper", rows: int) -> None:
        config = network.config
        layers, heads = config.decoder_layers, config.decoder_attention_heads
        self.sound, self.text = (
            torch.empty(
                (layers, 2, rows, heads, positions, config.d_model // heads),
                dtype=network.dtype,
                device=network.device,
            )
            for positions in (config.max_source_positions, config.max_target_positions)
        )

    @staticmethod
    def row_bytes(config: WhisperConfig, dtype: torch.dtype) -> int:
        positions = config.max_source_positions + config.max_target_positions
        return config.decoder_layers * 2 * positions * config.d_model * dtype.itemsize

    def move(self, source: int, target: int, length: int) -> None:
        """Put one row, whose text has `length` positions, in another's place."""
        self.sound[:, :, target] = self.sound[:, :, source]
        self.text[:, :, target, :, :length] = self.text[:, :, source, :, :length]


class Whisper:
    def __init__(self, config: WhisperConfig, weights: Weights) -> None:
        self.config, self.dtype, self.device = config, weights.dtype, weights.device
        self._spectrogram = WhisperFeatureExtractor(config.num_mel_bins)
        self._embedding = weights.matrix("decoder.embed_tokens")  # the output layer too
        self._convolutions = [(weights.matrix(f"encoder.conv{stride}"), stride) for stride in (1, 2)]
        self._sound_positions = weights.tensor("encoder.embed_positions.weight")
        self._text_positions = weights.tensor("decoder.embed_positions.weight")
        self._encoder = [
            _Layer(weights, f"encoder.layers.{index}", config.encoder_attention_heads)
            for index in range(config.encoder_layers)
        ]
        self._decoder = [
            _DecoderLayer(weights, f"decoder.layers.{index}", config.decoder_attention_heads)
            for index in range(config.decoder_layers)
        ]
        self._encoder_norm = _Norm(weights, "encoder.layer_norm")
        self._decoder_norm = _Norm(weights, "decoder.layer_norm")

    def encode(self, sound: Samples, between_layers: Callable[[], None]) -> torch.Tensor:
        """One window, as [1, positions, width]."""
        mels = self._spectrogram(sound, sampling_rate=RATE, return_tensors="pt").input_features
        x: torch.Tensor = mels.to(self.device, self.dtype).mT
        for matrix, stride in self._convolutions:
            x = functional.gelu(matrix(functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)))
        x += self._sound_positions
        for layer in self._encoder:
            between_layers()
            x = layer.encode(x)
        return self._encoder_norm(x)

    def attach(self, encoded: torch.Tensor, cache: Cache, row: int) -> None:
        """Let a row of the cache hear a window."""
        for layer, sound in zip(self._decoder, cache.sound, strict=True):
            sound[:, row] = layer.keys_and_values(encoded)[:, 0]

    def decode(self, tokens: torch.Tensor, start: int, cache: Cache) -> torch.Tensor:
        """The states of [rows, positions], on the cache's first rows. Several positions must start at 0."""
        rows, end = len(tokens), start + tokens.shape[1]
        x = self._embedding.rows(tokens.to(self.device)) + self._text_positions[start:end]
        for layer, text, sound in zip(self._decoder, cache.text, cache.sound, strict=True):
            x = layer.decode(x, text[:, :rows, :, :end], sound[:, :rows])
        return x

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._embedding(self._decoder_norm(states)).float()
