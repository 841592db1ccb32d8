"""Packs weights into the panels that the kernels read, and checks what is handed to them."""

import ctypes
from array import array

import torch

from gpupool.runtime.cpu.library import CpuKernels, Program
from gpupool.runtime.cpu.structs import Batch, Matrix, Pack, Product, Round, Stage, Unpacked
from gpupool.runtime.quantized import Quantized, Weight, check_alike

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # `Format` in matrix.h
_STRIP = 8  # inputs whose codes the kernels read together


def pack(kernels: CpuKernels, weight: Weight, up: Weight | None = None) -> Matrix:
    """A packed copy of [outputs, inputs], no larger. With `up`, a product is silu(weight x) * (up x)."""
    if up is not None and (up.shape, up.dtype) != (weight.shape, weight.dtype):
        raise ValueError("The gate and up matrices must have the same shape and dtype.")
    outputs, inputs = weight.shape
    parts = [weight] if up is None else [weight, up]
    check_alike(parts)
    if isinstance(weight, Quantized) and weight.group % _STRIP:  # such groups save next to nothing
        return pack(kernels, *(part[:] for part in parts))

    sources = [_unpacked(part) for part in parts]
    form = {"format": _FORMATS[weight.dtype], "outputs": outputs, "inputs": inputs, "gated": up is not None}
    order = None
    if isinstance(weight, Quantized):
        form |= {"bits": weight.bits, "group": weight.group}
        order = None if weight.order is None else kernels.arena.keep(weight.order, torch.int64)
    size = kernels.native.gp_matrix_bytes(ctypes.byref(Matrix(**form)))
    matrix = Matrix(panels=kernels.arena.take(size), order=order, **form)
    stage = Pack(matrix=matrix, weight=sources[0], up=sources[-1])
    kernels.run(Program(kernels, [stage]), Batch())
    return matrix


def _unpacked(weight: Weight) -> Unpacked:
    stored = weight.scales if isinstance(weight, Quantized) else weight
    if stored.dtype not in _FORMATS or not stored.is_cpu:
        raise ValueError(f"Cannot pack {stored.dtype} on {stored.device}: use 16- or 32-bit floats in RAM.")
    if isinstance(weight, torch.Tensor):
        return Unpacked(weights=weight.contiguous())
    columns = weight.codes.shape[1] * 8 // weight.bits
    return Unpacked(weights=weight.codes, scales=weight.scales, offsets=weight.offsets, columns=columns)


class Products:
    """Makes the stages of products that run one after another, on up to `rows` rows."""

    def __init__(self, kernels: CpuKernels, rows: int) -> None:
        self._native = kernels.native
        self._rows = rows
        self._rounded: dict[int, torch.Tensor] = {}  # by the bytes in a row

    def stages(
        self,
        matrix: Matrix,
        x: torch.Tensor,
        out: torch.Tensor,
        bias: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> list[Stage]:
        if not matrix.bits:
            return [Product(matrix=matrix, bias=bias, x=x, out=out, accumulate=accumulate)]
        size = self._native.gp_rounded_bytes(ctypes.byref(matrix))
        rounded = self._rounded.setdefault(size, floats(self._rows, size // 4))
        return [
            Round(matrix=matrix, x=x, out=rounded),
            Product(matrix=matrix, bias=bias, x=rounded, out=out, accumulate=accumulate),
        ]


def checked_rows(x: torch.Tensor, width: int) -> torch.Tensor:
    """[..., width] as contiguous [rows, width]. The kernels trust their pointers, so this must not."""
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[-1:] != (width,):
        raise ValueError(
            f"Expected float32 [..., {width}] in RAM, not {x.dtype} {list(x.shape)} on {x.device}."
        )
    if x.dim() == 2 and x.is_contiguous() and not x.requires_grad:
        return x
    return x.detach().reshape(-1, width).contiguous()


def checked_tokens(tokens: list[int], matrix: Matrix) -> "array[int]":
    """Row numbers of `matrix`, in 64 bits."""
    if tokens and not 0 <= min(tokens) <= max(tokens) < matrix.outputs:
        raise IndexError(f"Token ids must be from 0 to {matrix.outputs - 1}.")
    return array("q", tokens)


def floats(*shape: int) -> torch.Tensor:
    """Room for a kernel's result, whatever torch's default dtype and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")
