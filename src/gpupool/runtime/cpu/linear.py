"""A linear layer on packed weights, for models that otherwise run on torch."""

import torch
from torch import nn

from gpupool.runtime.cpu.library import CpuKernels, Program
from gpupool.runtime.cpu.matrix import Products, checked_rows, checked_tokens, floats, pack
from gpupool.runtime.cpu.structs import Batch, Lookup
from gpupool.runtime.quantized import Weight


class PackedLinear(nn.Module):
    """Stands in for `nn.Linear` at inference, in float32. It copies `weight`, [outputs, inputs]."""

    def __init__(self, kernels: CpuKernels, weight: Weight, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"Expected a bias of {self.out_features} numbers, not {list(bias.shape)}.")
        self._kernels = kernels
        self._matrix = pack(kernels, weight)
        self._bias = None if bias is None else kernels.arena.keep(bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Float32 [..., inputs] to [..., outputs]."""
        rows = checked_rows(x, self.in_features)
        out = floats(*x.shape[:-1], self.out_features)
        stages = Products(self._kernels, len(rows)).stages(self._matrix, rows, out, self._bias)
        self._kernels.run(Program(self._kernels, stages), Batch(rows=len(rows)))
        return out

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """`weight[ids]` in float32: the embedding, where it is tied to this layer."""
        tokens = checked_tokens(ids.flatten().tolist(), self._matrix)
        out = floats(*ids.shape, self.in_features)
        lookup = Lookup(matrix=self._matrix, out=out)
        self._kernels.run(Program(self._kernels, [lookup]), Batch(rows=len(tokens), tokens=tokens))
        return out
