"""Matrix products on a card: torch's own for plain weights, and Triton kernels for quantised ones."""

import torch
from triton import cdiv

from gpupool.runtime.cuda.quantized_kernels import add_splits, multiply, unpack
from gpupool.runtime.device import is_before_ampere
from gpupool.runtime.modules import TorchMatrix
from gpupool.runtime.quantized import Quantized, Weight

FUSED_ROWS = 128  # with more, unpacking the weights once for torch's product is quicker
OLD_CARD_FUSED_ROWS = 16  # where only torch's product has tensor cores
UNPACKED_WEIGHTS = 2**26  # at a time
OUTPUT_BLOCK = 32
PROGRAMS = 1024  # with fewer, a product's inputs are split among several
MAX_SPLITS = 8
SUM_BLOCK = 256


def linear(inputs: torch.Tensor, weight: Weight) -> torch.Tensor:
    """[rows, inputs] to [rows, outputs]."""
    if isinstance(weight, torch.Tensor):
        return torch.nn.functional.linear(inputs, weight)
    inputs = inputs.contiguous() if weight.order is None else inputs.index_select(1, weight.order)
    out = inputs.new_empty((len(inputs), weight.shape[0]))
    fused_rows = OLD_CARD_FUSED_ROWS if is_before_ampere(inputs.device) else FUSED_ROWS
    (_fused_product if len(inputs) <= fused_rows else _unpacked_product)(inputs, weight, out)
    return out


def _fused_product(inputs: torch.Tensor, weight: Quantized, out: torch.Tensor) -> None:
    (rows, outputs), sizes = out.shape, _sizes(weight)
    block_m = 16 if rows <= 16 else 64
    tiles = cdiv(rows, block_m), cdiv(outputs, OUTPUT_BLOCK)
    splits = min(cdiv(PROGRAMS, tiles[0] * tiles[1]), MAX_SPLITS, sizes["WIDTH"] // sizes["BLOCK_K"])
    partials = out if splits == 1 else out.new_empty((splits, rows, outputs), dtype=torch.float32)
    multiply[(*tiles, splits)](
        *(inputs, weight.codes, weight.scales, weight.offsets, partials, rows, outputs),
        **sizes,
        BLOCK_M=block_m,
        # Four would select Hopper's asynchronous products, which gave wrong results here on Triton 3.6.
        num_warps=2,
        num_stages=3 if rows <= 16 else 2 if inputs.element_size() == 2 else 1,
    )
    if splits > 1:
        add_splits[(cdiv(out.numel(), SUM_BLOCK),)](partials, out, splits, out.numel(), MAX_SPLITS, SUM_BLOCK)


def _unpacked_product(inputs: torch.Tensor, weight: Quantized, out: torch.Tensor) -> None:
    outputs, sizes = out.shape[1], _sizes(weight)
    piece = cdiv(outputs, cdiv(outputs * weight.inputs, UNPACKED_WEIGHTS) * OUTPUT_BLOCK) * OUTPUT_BLOCK
    plain = inputs.new_empty((piece, weight.inputs))
    for start in range(0, outputs, piece):
        stop = min(start + piece, outputs)
        grid = sizes["WIDTH"] // sizes["BLOCK_K"], cdiv(stop - start, OUTPUT_BLOCK)
        unpack[grid](weight.codes, weight.scales, weight.offsets, plain, start, stop, **sizes)
        torch.mm(inputs, plain[: stop - start].T, out=out[:, start:stop])


def _sizes(weight: Quantized) -> dict[str, int]:
    width = weight.codes.shape[1]
    return {
        "INPUTS": weight.inputs,
        "WIDTH": width,
        "BITS": weight.bits,
        "GROUP": weight.group,
        "BLOCK_N": OUTPUT_BLOCK,
        "BLOCK_K": 64 if width % 128 else 128,
    }


class TritonMatrix(TorchMatrix):
    """The same for transformers' own layers."""

    def _product(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device_of(inputs):
            rows = linear(inputs.flatten(0, -2), self._weight)
            return torch.unflatten(rows, 0, inputs.shape[:-1])
