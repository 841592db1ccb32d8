"""Matrix products on a card: torch's own for plain weights, and a Triton kernel for quantised ones."""

import torch
from triton import cdiv

from gpupool.runtime.cuda.quantized_kernels import multiply
from gpupool.runtime.modules import TorchMatrix
from gpupool.runtime.quantized import Weight

PROGRAMS = 512  # with fewer, a product's inputs are split among several
MAX_SPLITS = 8


def linear(inputs: torch.Tensor, weight: Weight) -> torch.Tensor:
    """[rows, inputs] to [rows, outputs]."""
    if isinstance(weight, torch.Tensor):
        return torch.nn.functional.linear(inputs, weight)
    if weight.order is not None:
        inputs = inputs[:, weight.order]
    rows, (outputs, width) = len(inputs), weight.codes.shape
    block_m, block_n, block_k = (16, 64, 64 if width % 128 else 128) if rows <= 16 else (64, 64, 64)
    tiles = cdiv(rows, block_m), cdiv(outputs, block_n)
    splits = min(cdiv(PROGRAMS, tiles[0] * tiles[1]), MAX_SPLITS, width // block_k)
    out = inputs.new_empty((splits, rows, outputs), dtype=torch.float32 if splits > 1 else inputs.dtype)
    multiply[(*tiles, splits)](
        *(inputs.contiguous(), weight.codes, weight.scales, weight.offsets, out, rows),
        INPUTS=weight.inputs,
        OUTPUTS=outputs,
        WIDTH=width,
        BITS=weight.bits,
        GROUP=weight.group,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_stages=3 if inputs.element_size() == 2 else 1,
    )
    return out.sum(0).to(inputs.dtype) if splits > 1 else out[0]


class TritonMatrix(TorchMatrix):
    """The same for transformers' own layers."""

    def _product(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device_of(inputs):
            return linear(inputs.flatten(0, -2), self._weight).unflatten(0, inputs.shape[:-1])
