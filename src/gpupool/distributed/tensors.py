"""A tensor as bytes: a checked header, then its values as they lie in memory, little-endian."""

import math
import struct

import numpy as np
import torch

from gpupool.errors import GpupoolError

_MAGIC = b"gpt1"
_HEADER = struct.Struct("<4sBB")  # then each dimension, in 32 bits
# A dtype's place here is its code.
_DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_MAX_DIMENSIONS = 8
_MAX_VALUES = 2**48  # were no dimension 0. Past this, strides would overflow


class TensorError(GpupoolError, ValueError):
    pass


def serialize_tensor(tensor: torch.Tensor) -> bytes:
    """Nothing is rounded. Raises `TensorError`."""
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.dim() > _MAX_DIMENSIONS:
        raise TensorError(
            f"A {tensor.dtype} tensor of {tensor.dim()} dimensions cannot be sent. "
            f"Give a dense one of real numbers, in at most {_MAX_DIMENSIONS}."
        )
    header = _HEADER.pack(_MAGIC, _DTYPES.index(tensor.dtype), tensor.dim())
    values = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return b"".join((header, struct.pack(f"<{tensor.dim()}I", *tensor.shape), values.tobytes()))


def deserialize_tensor(data: bytes) -> torch.Tensor:
    """A tensor in RAM. Raises `TensorError`, before it has spent any memory."""
    try:
        magic, code, dimensions = _HEADER.unpack_from(data)
        shape = struct.unpack_from(f"<{dimensions}I", data, _HEADER.size)
    except struct.error:
        magic = None
    if (
        magic != _MAGIC
        or code >= len(_DTYPES)
        or dimensions > _MAX_DIMENSIONS
        or math.prod(filter(None, shape)) > _MAX_VALUES
    ):
        raise TensorError("These bytes do not begin with a tensor's header. Make them with serialize_tensor.")
    dtype, values = _DTYPES[code], memoryview(data)[_HEADER.size + 4 * dimensions :]
    if len(values) != (size := math.prod(shape) * dtype.itemsize):
        raise TensorError(
            f"The tensor's header says {dtype} {list(shape)}, which takes {size} bytes, "
            f"but {len(values)} follow it. Send it whole."
        )
    if not size:
        return torch.empty(shape, dtype=dtype)
    if dtype == torch.float32:  # as in every hop, where torch's `view` would cost more than all the rest
        return torch.from_numpy(np.ndarray(shape, np.float32, bytearray(values)))
    if dtype == torch.bool:  # any byte but 0 and 1 would be an invalid one
        return torch.frombuffer(bytearray(values), dtype=torch.uint8).view(shape) != 0
    return torch.frombuffer(bytearray(values), dtype=dtype).view(shape)
