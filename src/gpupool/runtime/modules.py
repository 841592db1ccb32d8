"""Stand-ins for the modules that hold large weights, which are stored in one dtype and used in another."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import nn

SLICE = 2**18  # weights widened at a time: a megabyte, which stays in the cache for its product


class Matrix(Protocol):
    """A linear layer that can also serve as an embedding."""

    def __call__(self, inputs: torch.Tensor, /) -> torch.Tensor: ...

    def rows(self, ids: torch.Tensor) -> torch.Tensor: ...


MatrixFactory = Callable[[torch.Tensor, torch.Tensor | None], Matrix]  # from a weight and a bias


class TorchMatrix(nn.Module):
    """Computes in `dtype`, whatever the weight is stored in."""

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, device: torch.device, dtype: torch.dtype
    ):
        super().__init__()
        self._weight = weight.contiguous().to(device)
        self._bias = None if bias is None else bias.to(device, dtype)
        self._dtype = dtype

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._weight.dtype == self._dtype:
            return nn.functional.linear(inputs, self._weight, self._bias)
        slices = self._weight.split(max(SLICE // self._weight.shape[1], 64))
        outputs = torch.cat([nn.functional.linear(inputs, part.to(self._dtype)) for part in slices], dim=-1)
        return outputs if self._bias is None else outputs.add_(self._bias)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self._weight[ids].to(self._dtype)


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

    def __init__(self, stack: torch.Tensor, dtype: torch.dtype) -> None:
        self._stack = stack
        self._dtype = dtype

    def __getitem__(self, expert: torch.Tensor) -> torch.Tensor:
        return self._stack[expert].to(self._dtype)
