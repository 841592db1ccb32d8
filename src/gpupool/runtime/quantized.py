"""The one form in which quantised matrices are held, wherever they came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import torch
from torch.nn.functional import pad

from gpupool.errors import ModelError
from gpupool.modelspec.quantization import ROW_ALIGNMENT


@dataclass(frozen=True)
class Quantized:
    """weight = level * scale + offset, with a scale and an offset for each group of a row's columns.

    A level is a signed byte, or a nibble less 8. The low nibbles of a row are the first half of its columns
    and the high nibbles the second, so that unpacking never interleaves. Rows are padded with zero weights.
    """

    bits: int
    group: int
    inputs: int  # columns, without the padding
    codes: torch.Tensor  # uint8 [outputs, bytes]
    scales: torch.Tensor  # [outputs, groups], in the model's dtype
    offsets: torch.Tensor | None
    order: torch.Tensor | None = None  # int64 [inputs]: the input that each column multiplies, if not its own

    @classmethod
    def pack(
        cls, bits: int, group: int, levels: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None
    ) -> "Quantized":
        """From int8 `levels`, [outputs, inputs]."""
        inputs = levels.shape[1]
        padded = inputs + -inputs % (math.lcm(ROW_ALIGNMENT, group) * 8 // bits)
        levels = pad(levels, (0, padded - inputs))
        if bits == 4:
            low, high = (levels + 8).view(torch.uint8).chunk(2, dim=1)
            levels = low | high << 4
        groups = (0, padded // group - scales.shape[1])
        offsets = None if offsets is None else pad(offsets, groups).contiguous()
        return cls(
            bits,
            group,
            inputs,
            levels.view(torch.uint8).contiguous(),
            pad(scales, groups).contiguous(),
            offsets,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    def to(self, device: torch.device) -> "Quantized":
        offsets, order = (None if part is None else part.to(device) for part in (self.offsets, self.order))
        return replace(
            self, codes=self.codes.to(device), scales=self.scales.to(device), offsets=offsets, order=order
        )

    def __getitem__(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """Those rows as plain weights, rounded to the model's dtype as the kernels round them."""
        codes = self.codes[rows]
        levels = (
            codes.view(torch.int8)
            if self.bits == 8
            else torch.cat((codes & 15, codes >> 4), dim=-1).view(torch.int8) - 8
        )
        grouped, scales = levels.unflatten(-1, (-1, self.group)).to(self.dtype), self.scales[rows][..., None]
        grouped = (
            grouped * scales
            if self.offsets is None
            else self.offsets[rows][..., None].addcmul(grouped, scales)
        )
        weights = grouped.flatten(-2)[..., : self.inputs]
        return (
            weights if self.order is None else torch.empty_like(weights).index_copy_(-1, self.order, weights)
        )


Weight: TypeAlias = torch.Tensor | Quantized


def join(parts: Sequence[Weight]) -> Weight:
    """Matrices that take the same input, as one with all their outputs."""
    first = parts[0]
    if len(parts) == 1:
        return first
    check_alike(parts)
    if isinstance(first, torch.Tensor):
        return torch.cat(cast("list[torch.Tensor]", parts))
    alike = cast("list[Quantized]", parts)
    offsets = [part.offsets for part in alike if part.offsets is not None]
    return replace(
        alike[0],
        codes=torch.cat([part.codes for part in alike]),
        scales=torch.cat([part.scales for part in alike]),
        offsets=torch.cat(offsets) if offsets else None,
    )


def check_alike(parts: Sequence[Weight]) -> None:
    """Matrices that take the same input are multiplied as one."""
    if not all(_same_columns(part, parts[0]) for part in parts[1:]):
        raise ModelError("Matrices that share an input are quantised differently. Choose another checkpoint.")


def _same_columns(part: Weight, first: Weight) -> bool:
    if isinstance(part, torch.Tensor) or isinstance(first, torch.Tensor):
        return isinstance(part, torch.Tensor) and isinstance(first, torch.Tensor)
    if (part.bits, part.group) != (first.bits, first.group):
        return False
    if part.order is None or first.order is None:
        return part.order is first.order
    return torch.equal(part.order, first.order)
