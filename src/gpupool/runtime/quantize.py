"""Quantises a matrix on loading."""

import torch
from torch.nn.functional import pad

from gpupool.modelspec.quantization import Grid
from gpupool.runtime.quantized import Quantized, Weight, join

# Weights worked on at a time. A CPU's stay in its cache; a card's make each launch count.
CPU_PIECE = 2**16
CARD_PIECE = 2**23
REFITS = 3


def quantize(matrix: torch.Tensor, grid: Grid, device: torch.device) -> Weight:
    """Every device gives the same codes: each step is one rounded operation, and sums are in float64."""
    size = CPU_PIECE if device.type == "cpu" else CARD_PIECE
    pieces = matrix.split(max(size // matrix.shape[1], 1))
    return join([_quantize(piece.to(device), grid) for piece in pieces])


def _quantize(matrix: torch.Tensor, grid: Grid) -> Quantized:
    inputs = matrix.shape[1]
    groups = pad(matrix.float(), (0, -inputs % grid.group)).unflatten(1, (-1, grid.group))
    if grid.bits == 8:
        scales, offsets = (groups.abs().amax(2) * (1 / 127)).to(matrix.dtype), None
    else:
        scales, offsets = _fit(groups, matrix.dtype)
    levels = _levels(groups, scales, offsets, grid.bits).flatten(1)[:, :inputs].to(torch.int8)
    return Quantized.pack(grid.bits, grid.group, levels, scales, offsets)


def _fit(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Starts from each group's range, then in turn rounds to the grid and fits the grid by least squares."""
    low, high = groups.aminmax(dim=2)
    step = (high - low) * (1 / 15)
    scales, offsets = step.to(dtype), (low + 8 * step).to(dtype)
    mean = groups.mean(2, dtype=torch.float64)
    for _ in range(REFITS):
        levels = _levels(groups, scales, offsets, bits=4)
        mean_level = levels.mean(2).double()  # sums of small integers are exact in any order
        variance = levels.square().mean(2).double() - mean_level.square()
        covariance = (levels * groups).mean(2, dtype=torch.float64) - mean_level * mean
        scales = (covariance / variance).where(variance > 0, 0).float().to(dtype)
        offsets = (mean - scales * mean_level).float().to(dtype)
    return scales, offsets


def _levels(
    groups: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None, bits: int
) -> torch.Tensor:
    centred = groups if offsets is None else groups - offsets[..., None]
    levels = centred / scales.where(scales != 0, 1)[..., None]
    return levels.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
