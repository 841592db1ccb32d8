"""A range of Llama-shaped layers as one program of CPU kernels."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gpupool.errors import ModelError
from gpupool.runtime.cpu.library import CpuKernels, Program
from gpupool.runtime.cpu.matrix import Products, checked_rows, checked_tokens, floats, pack
from gpupool.runtime.cpu.structs import (
    Angles,
    Attention,
    AttentionSpread,
    Batch,
    Lookup,
    Matrix,
    Norm,
    Pages,
    Rope,
    Stage,
)
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.llama import LlamaLayer, LlamaShape, LlamaWeights
from gpupool.runtime.quantized import Weight
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.step import PAGE_SIZE, Step

_USUAL_ROWS = 512  # a larger step gets buffers of its own, which are freed after it


class _Layer:
    """A `LlamaLayer`, packed."""

    def __init__(self, kernels: CpuKernels, layer: LlamaLayer[Weight]) -> None:
        keep = kernels.arena.keep
        self.window = layer.window or 0
        self.attention_norm, self.mlp_norm = keep(layer.attention_norm), keep(layer.mlp_norm)
        self.qkv_bias, self.query_norm, self.key_norm = (
            None if vector is None else keep(vector)
            for vector in (layer.qkv_bias, layer.query_norm, layer.key_norm)
        )
        self.qkv = pack(kernels, layer.qkv)
        self.out = pack(kernels, layer.out)
        self.gate_up = pack(kernels, layer.gate, layer.up)
        self.down = pack(kernels, layer.down)


class _Head(NamedTuple):
    embedding: Matrix
    norm: torch.Tensor
    output: Matrix


class _Plan(NamedTuple):
    """The layers as a program that updates `hidden` in place."""

    hidden: NDArray[np.float32]
    program: Program


class _Readout:
    """The final norm and the output layer, for up to `rows` rows."""

    def __init__(self, kernels: CpuKernels, head: _Head, shape: LlamaShape, rows: int) -> None:
        self._kernels, self._outputs = kernels, head.output.outputs
        normed = floats(rows, shape.hidden)
        self._stages = [
            Norm(weight=head.norm, out=normed, size=shape.hidden, eps=shape.eps),
            *Products(kernels, rows).stages(head.output, normed, floats(0)),
        ]
        self._program = Program(kernels, self._stages)

    def run(self, hidden: torch.Tensor) -> torch.Tensor:
        rows = hidden.shape[0]
        logits = floats(rows, self._outputs)
        self._stages[0].x, self._stages[-1].out = hidden.data_ptr(), logits.data_ptr()
        self._kernels.run(self._program, Batch(rows=rows))
        return logits


class CpuLlama(ModelShard):
    """Runs a step in one native call. Its buffers serve one step at a time."""

    def __init__(self, kernels: CpuKernels, weights: LlamaWeights[Weight], layers: range) -> None:
        self.layers = layers
        self.device = torch.device("cpu")
        self.kernels = "tuned"
        self._kernels = kernels
        self._shape = shape = weights.shape
        if 2 * len(shape.frequencies) != shape.head_dim or shape.heads % shape.kv_heads:
            raise ModelError(
                "config.json does not fit this family: rope must turn whole heads, and the KV heads must "
                "divide the heads. Use the config that came with these weights."
            )
        # The largest matrices go first, so that their unpacked copies are gone before memory fills.
        self._head = _pack_head(kernels, weights) if layers.start == 0 else None
        self._layers = {index: _Layer(kernels, weights.layer(index)) for index in layers}

    def attach(self, pool: KVCachePool) -> None:
        page = (2, self._shape.kv_heads, PAGE_SIZE, self._shape.head_dim)
        for pages in (pool[index] for index in self.layers):
            if pages.dtype != torch.float32 or not pages.is_cpu or pages.shape[1:] != page:
                raise ValueError(f"The CPU kernels need float32 KV pages of shape {list(page)}, in RAM.")
        super().attach(pool)
        self._usual = self._plan(_USUAL_ROWS)

    def forward(self, step: Step, hidden: torch.Tensor | None = None) -> torch.Tensor:
        if any(span.start + span.length > PAGE_SIZE * len(span.pages) for span in step.spans):
            raise IndexError("A span of the step has fewer pages than its positions need.")
        if not step.keeps_within(self.pool.pages) or any(span.start < 0 for span in step.spans):
            raise IndexError(
                f"The step names a position or a page outside the pool's {self.pool.pages} pages."
            )
        positions, slots, spans, pages = step.arrays
        rows, given = len(positions), len(step.tokens) if hidden is None else hidden.shape[0]
        if given != rows:
            raise ValueError(f"The step's spans have {rows} rows, but its input has {given}.")

        plan = self._usual if rows <= _USUAL_ROWS else self._plan(rows)
        # Copies go through numpy: torch's would wake its own threads, to spin beside ours.
        states = plan.hidden[:rows]
        tokens = None
        if hidden is None:
            tokens = checked_tokens(step.tokens, self._own_head().embedding)
        else:
            states[:] = checked_rows(hidden, self._shape.hidden).numpy()
        batch = Batch(
            rows=rows,
            tokens=tokens,
            positions=positions,
            slots=slots,
            spans=spans,
            span_count=len(step.spans),
            pages=pages,
        )
        self._kernels.run(plan.program, batch)
        return torch.from_numpy(states.copy())

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        head, shape = self._own_head(), self._shape
        hidden = checked_rows(hidden, shape.hidden)
        if (rows := hidden.shape[0]) > _USUAL_ROWS:
            return _Readout(self._kernels, head, shape, rows).run(hidden)
        return self._readout.run(hidden)

    @cached_property
    def _readout(self) -> _Readout:
        return _Readout(self._kernels, self._own_head(), self._shape, _USUAL_ROWS)

    def _own_head(self) -> _Head:
        if self._head is None:
            raise ValueError(f"A shard from layer {self.layers.start} has no embedding or output layer.")
        return self._head

    def _plan(self, rows: int) -> _Plan:
        buffers = _Buffers(self._kernels, self._shape, rows)
        stages: list[Stage] = [Lookup(matrix=self._head.embedding, out=buffers.hidden)] if self._head else []
        stages.append(buffers.angles())
        for index, layer in self._layers.items():
            stages += buffers.layer(layer, self.pool[index])
        return _Plan(buffers.hidden.numpy(), Program(self._kernels, stages))


class _Buffers:
    """The activations of a step, which all layers share, and the stages that pass them along."""

    def __init__(self, kernels: CpuKernels, shape: LlamaShape, rows: int) -> None:
        self._shape = shape
        self._threads = kernels.threads
        self._product = Products(kernels, rows).stages
        self.hidden = floats(rows, shape.hidden)
        self._normed = floats(rows, shape.hidden)
        self._turns = floats(rows, shape.head_dim)
        self._qkv = floats(rows, shape.heads + 2 * shape.kv_heads, shape.head_dim)
        self._attended = floats(rows, shape.heads, shape.head_dim)
        self._gated = floats(rows, shape.intermediate)
        self._scratch = floats(kernels.native.gp_attention_floats(shape.head_dim, kernels.threads))

    def angles(self) -> Stage:
        shape = self._shape
        frequencies = shape.frequencies.float().contiguous()
        return Angles(
            frequencies=frequencies, turns=self._turns, pairs=shape.head_dim // 2, scale=shape.rope_scale
        )

    def layer(self, layer: _Layer, kv: torch.Tensor) -> list[Stage]:
        shape, hidden, normed, qkv = self._shape, self.hidden, self._normed, self._qkv
        pages = Pages(data=kv, kv_heads=shape.kv_heads, head_dim=shape.head_dim)
        attention = [
            stage(
                pages=pages,
                qkv=qkv,
                out=self._attended,
                heads=shape.heads,
                window=layer.window,
                scratch=self._scratch,
                threads=self._threads,
            )
            for stage in (AttentionSpread, Attention)
        ]
        return [
            Norm(weight=layer.attention_norm, x=hidden, out=normed, size=shape.hidden, eps=shape.eps),
            *self._product(layer.qkv, normed, qkv, layer.qkv_bias),
            Rope(
                pages=pages,
                qkv=qkv,
                heads=shape.heads,
                turns=self._turns,
                query_norm=layer.query_norm,
                key_norm=layer.key_norm,
                eps=shape.eps,
            ),
            *attention,
            *self._product(layer.out, self._attended, hidden, accumulate=True),
            Norm(weight=layer.mlp_norm, x=hidden, out=normed, size=shape.hidden, eps=shape.eps),
            *self._product(layer.gate_up, normed, self._gated),
            *self._product(layer.down, self._gated, hidden, accumulate=True),
        ]


def _pack_head(kernels: CpuKernels, weights: LlamaWeights[Weight]) -> _Head:
    embedding = pack(kernels, weights.embedding())
    output = weights.output()
    norm = kernels.arena.keep(weights.final_norm())
    return _Head(embedding, norm, embedding if output is None else pack(kernels, output))
