"""Stand-ins for the modules that hold large weights, which are stored in one dtype and used in another."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from gpupool.runtime.device import CPU
from gpupool.runtime.quantized import Weight

# Weights widened at a time. A CPU's stay in its cache for their product; a card's make each launch count.
CPU_SLICE = 2**18
CARD_SLICE = 2**24


class Matrix(Protocol):
    """A linear layer that can also serve as an embedding."""

    def __call__(self, inputs: torch.Tensor, /) -> torch.Tensor: ...

    def rows(self, ids: torch.Tensor) -> torch.Tensor: ...


# From a weight, of a kind that it takes, and a bias.
MatrixFactory = Callable[[Any, torch.Tensor | None], Matrix]


class TorchMatrix(nn.Module):
    """Computes in `dtype`, however the weight is stored."""

    def __init__(
        self, weight: Weight, bias: torch.Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._weight = weight.to(device)
        self._bias = None if bias is None else bias.to(device, dtype)
        self._dtype = dtype
        self._slice = max((CPU_SLICE if device == CPU else CARD_SLICE) // weight.shape[1], 64)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if isinstance(self._weight, torch.Tensor) and self._weight.dtype == self._dtype:
            return nn.functional.linear(inputs, self._weight, self._bias)
        outputs = self._product(inputs)
        return outputs if self._bias is None else outputs.add_(self._bias)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self._weight[ids].to(self._dtype)

    def _product(self, inputs: torch.Tensor) -> torch.Tensor:
        starts = range(0, self._weight.shape[0], self._slice)
        slices = (self._weight[start : start + self._slice].to(self._dtype) for start in starts)
        return torch.cat([nn.functional.linear(inputs, part) for part in slices], dim=-1)


class Lookup(nn.Module):
    """An embedding over a matrix, which a tied output layer shares."""

    def __init__(self, matrix: Matrix, scale: torch.Tensor | None) -> None:
        super().__init__()
        self._rows = matrix.rows
        self._scale = scale

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self._rows(ids)
        return rows if self._scale is None else rows * self._scale.to(rows.dtype)


class Experts:
    """A stack of experts' matrices. Only those that a step picks are widened."""

    def __init__(self, stack: list[Weight], dtype: torch.dtype) -> None:
        self._stack = stack
        self._dtype = dtype

    def __getitem__(self, expert: torch.Tensor) -> torch.Tensor:
        return self._stack[int(expert)][:].to(self._dtype)
