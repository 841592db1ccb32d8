"""Packs weights into the panels that the kernels read, and checks what is handed to them."""

import ctypes

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from gpupool.runtime.cpu.library import CpuKernels, Program
from gpupool.runtime.cpu.structs import Batch, Matrix, Pack

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # `Format` in matrix.h


def pack(kernels: CpuKernels, weight: torch.Tensor, up: torch.Tensor | None = None) -> Matrix:
    """A packed copy of [outputs, inputs], in its dtype. With `up`, a product is silu(weight x) * (up x)."""
    if weight.dtype not in _FORMATS or not weight.is_cpu:
        raise ValueError(f"Cannot pack {weight.dtype} on {weight.device}: use 16- or 32-bit floats in RAM.")
    if up is not None and (up.shape, up.dtype, up.device) != (weight.shape, weight.dtype, weight.device):
        raise ValueError("The gate and up matrices must have the same shape, dtype and device.")
    outputs, inputs = weight.shape
    form = {"format": _FORMATS[weight.dtype], "outputs": outputs, "inputs": inputs, "gated": up is not None}
    size = kernels.native.gp_matrix_bytes(ctypes.byref(Matrix(**form)))
    matrix = Matrix(panels=kernels.arena.take(size), **form)
    stage = Pack(matrix=matrix, weight=weight.contiguous(), up=None if up is None else up.contiguous())
    kernels.run(Program(kernels, [stage]), Batch())
    return matrix


def checked_rows(x: torch.Tensor, width: int) -> torch.Tensor:
    """[..., width] as contiguous [rows, width]. The kernels trust their pointers, so this must not."""
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[-1:] != (width,):
        raise ValueError(
            f"Expected float32 [..., {width}] in RAM, not {x.dtype} {list(x.shape)} on {x.device}."
        )
    return x.detach().reshape(-1, width).contiguous()


def checked_tokens(tokens: ArrayLike, matrix: Matrix) -> NDArray[np.int64]:
    """Row numbers of `matrix`, flat."""
    ids = np.asarray(tokens, dtype=np.int64).ravel()
    if ids.size and not 0 <= ids.min() <= ids.max() < matrix.outputs:
        raise IndexError(f"Token ids must be from 0 to {matrix.outputs - 1}.")
    return ids


def floats(*shape: int) -> torch.Tensor:
    """Room for a kernel's result, whatever torch's default dtype and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")
