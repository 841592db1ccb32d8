"""The library's argument structs. Each mirrors the C struct of its name, whose comments give the shapes."""

import ctypes
from array import array
from ctypes import c_double, c_int64, c_void_p
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray


class Struct(ctypes.Structure):
    """Takes contiguous tensors and arrays for its pointers, and keeps them alive."""

    def __init__(
        self, **fields: "torch.Tensor | NDArray[np.integer] | array[int] | Struct | float | None"
    ) -> None:
        self._alive = fields
        for name, value in fields.items():
            if isinstance(value, array):
                setattr(self, name, value.buffer_info()[0])
            elif isinstance(value, torch.Tensor):
                setattr(self, name, value.data_ptr())
            else:
                setattr(self, name, value.ctypes.data if isinstance(value, np.ndarray) else value)


class Batch(Struct):
    _fields_ = (
        ("rows", c_int64),
        ("tokens", c_void_p),
        ("positions", c_void_p),
        ("slots", c_void_p),
        ("spans", c_void_p),
        ("span_count", c_int64),
        ("pages", c_void_p),
    )


class Matrix(Struct):
    _fields_ = (
        ("panels", c_void_p),
        ("format", c_int64),
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("gated", c_int64),
        ("bits", c_int64),
        ("group", c_int64),
        ("order", c_void_p),
    )


class Unpacked(Struct):
    _fields_ = (("weights", c_void_p), ("scales", c_void_p), ("offsets", c_void_p), ("columns", c_int64))


class Pages(Struct):
    _fields_ = (("data", c_void_p), ("kv_heads", c_int64), ("head_dim", c_int64))


class Stage(Struct):
    """The arguments of one kernel."""

    kernel: ClassVar[str]  # its symbol in the library


class Pack(Stage):
    kernel = "gp_pack"
    _fields_ = (("matrix", Matrix), ("weight", Unpacked), ("up", Unpacked))


class Lookup(Stage):
    kernel = "gp_lookup"
    _fields_ = (("matrix", Matrix), ("out", c_void_p))


class Round(Stage):
    kernel = "gp_round"
    _fields_ = (("matrix", Matrix), ("x", c_void_p), ("out", c_void_p))


class Product(Stage):
    kernel = "gp_product"
    _fields_ = (
        ("matrix", Matrix),
        ("bias", c_void_p),
        ("x", c_void_p),
        ("out", c_void_p),
        ("accumulate", c_int64),
    )


class Norm(Stage):
    kernel = "gp_norm"
    _fields_ = (
        ("weight", c_void_p),
        ("x", c_void_p),
        ("out", c_void_p),
        ("size", c_int64),
        ("eps", c_double),
    )


class Angles(Stage):
    kernel = "gp_angles"
    _fields_ = (("frequencies", c_void_p), ("turns", c_void_p), ("pairs", c_int64), ("scale", c_double))


class Rope(Stage):
    kernel = "gp_rope"
    _fields_ = (
        ("pages", Pages),
        ("qkv", c_void_p),
        ("heads", c_int64),
        ("turns", c_void_p),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("eps", c_double),
    )


class Attention(Stage):
    kernel = "gp_attention"
    _fields_ = (
        ("pages", Pages),
        ("qkv", c_void_p),
        ("out", c_void_p),
        ("heads", c_int64),
        ("window", c_int64),
        ("scratch", c_void_p),
        ("threads", c_int64),
    )


class AttentionSpread(Attention):
    """Must run just ahead of an `Attention` with the same arguments."""

    kernel = "gp_attention_spread"
