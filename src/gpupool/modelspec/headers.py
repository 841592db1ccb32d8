"""The header of a safetensors file: where each tensor lies, and its type and shape."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO

from gpupool.errors import ModelError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

# The format's names, as torch's name and the bytes in an element.
_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "C64": ("complex64", 8),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U64": ("uint64", 8),
    "U32": ("uint32", 4),
    "U16": ("uint16", 2),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}


@dataclass(frozen=True)
class TensorEntry:
    dtype: str  # torch's name
    shape: tuple[int, ...]
    start: int  # bytes from the start of the file
    end: int


def read_header(file: BinaryIO, size: int, name: str) -> dict[str, TensorEntry]:
    """The tensors in a file of `size` bytes. Only the header is read."""
    try:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise ValueError("it has no safetensors header")
        header = json.loads(file.read(length))
        return {
            key: _entry(key, fields, 8 + length, size)
            for key, fields in header.items()
            if key != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{name} is damaged ({error}). Delete it and download it again.") from error


def write_header(tensors: Mapping[str, TensorEntry]) -> bytes:
    """The start of a file in which these tensors follow one another."""
    names = {ours: theirs for theirs, (ours, _) in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, entry in tensors.items():
        start, end = end, end + entry.end - entry.start
        header[key] = {"dtype": names[entry.dtype], "shape": entry.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _entry(key: str, fields: dict[str, list[int]], data_start: int, size: int) -> TensorEntry:
    dtype, width = _DTYPES[str(fields["dtype"])]
    shape, (start, end) = tuple(fields["shape"]), fields["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
        raise ValueError(f"{key} has an impossible shape or place")
    if end - start != math.prod(shape) * width:
        raise ValueError(f"the shape and the bytes of {key} disagree")
    if data_start + end > size:
        raise ValueError(f"it ends before {key} does")
    return TensorEntry(dtype, shape, data_start + start, data_start + end)
