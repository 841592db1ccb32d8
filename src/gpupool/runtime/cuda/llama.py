"""The fused Llama-shaped block on a card. The residual stream stays in float32, so a split rounds nothing."""

from dataclasses import dataclass

import torch

from gpupool.runtime.attention import AttentionRule
from gpupool.runtime.cuda.attention import attend
from gpupool.runtime.cuda.graphs import DecodeGraphs, StepInputs
from gpupool.runtime.cuda.linear import linear
from gpupool.runtime.cuda.pointwise import QkvExtras, add_norm, rope_store, silu_gate
from gpupool.runtime.device import upload
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.llama import LlamaLayer, LlamaWeights
from gpupool.runtime.quantized import Weight, join
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.step import Step


@dataclass(frozen=True)
class _Layer:
    attention_norm: torch.Tensor
    qkv: Weight
    extras: QkvExtras
    rule: AttentionRule
    out: Weight
    mlp_norm: torch.Tensor
    gate_up: Weight
    down: Weight


class CudaLlama(ModelShard):
    def __init__(
        self, weights: LlamaWeights[Weight], layers: range, device: torch.device, context: int
    ) -> None:
        self.layers, self.device, self.kernels = layers, device, "tuned"
        self._shape = weights.shape
        self._context = context
        self._frequencies = weights.shape.frequencies.to(device)
        self._layers = {index: self._upload(weights.layer(index)) for index in layers}
        self._dtype = self._layers[layers.start].qkv.dtype
        self._graphs: DecodeGraphs | None = None
        if layers.start == 0:
            self._embedding = weights.embedding().to(device)
            self._final_norm = weights.final_norm().to(device)
            output = weights.output()
            self._output = self._embedding if output is None else output.to(device)

    def attach(self, pool: KVCachePool) -> None:
        super().attach(pool)
        if self.device.type == "cuda":  # Triton's interpreter runs this class on a CPU
            with torch.cuda.device(self.device):
                self._graphs = DecodeGraphs(self._run, self._shape.hidden, self._context, self.device)

    def forward(self, step: Step, hidden: torch.Tensor | None = None) -> torch.Tensor:
        with torch.cuda.device_of(self._frequencies):
            if hidden is None:
                hidden = self._embedding[upload(step.tokens, torch.int64, self.device)]
            if self._graphs and self._graphs.covers(step):
                return self._graphs.replay(step, hidden)
            hidden = hidden.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            self._run(StepInputs.of(step, self.device), hidden)
            return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device_of(hidden):
            normed = add_norm(hidden.contiguous(), None, self._final_norm, self._shape.eps, self._dtype)
            return linear(normed, self._output).float()

    def _run(self, inputs: StepInputs, hidden: torch.Tensor) -> None:
        shape, update = self._shape, None
        angles = inputs.positions[:, None] * self._frequencies
        turns = torch.cat((angles.cos(), angles.sin()), dim=1).mul_(shape.rope_scale)
        for index, layer in self._layers.items():
            cache = self.pool[index]
            qkv = linear(add_norm(hidden, update, layer.attention_norm, shape.eps, self._dtype), layer.qkv)
            query = rope_store(qkv, turns, inputs.slots, cache, layer.extras, shape)
            update = linear(attend(cache, query, inputs.tables, layer.rule).flatten(1), layer.out)
            gate_up = linear(add_norm(hidden, update, layer.mlp_norm, shape.eps, self._dtype), layer.gate_up)
            update = linear(silu_gate(gate_up), layer.down)
        if update is not None:
            hidden += update

    def _upload(self, layer: LlamaLayer[Weight]) -> _Layer:
        device = self.device
        extras = (layer.qkv_bias, layer.query_norm, layer.key_norm)
        return _Layer(
            attention_norm=layer.attention_norm.to(device),
            qkv=layer.qkv.to(device),
            extras=QkvExtras(*(None if extra is None else extra.to(device) for extra in extras)),
            rule=AttentionRule(self._shape.head_dim**-0.5, layer.window),
            out=layer.out.to(device),
            mlp_norm=layer.mlp_norm.to(device),
            gate_up=join([layer.gate.to(device), layer.up.to(device)]),
            down=layer.down.to(device),
        )
