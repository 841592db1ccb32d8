"""The kinds of quantisation, and the bytes that a tensor takes under each."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from gpupool.errors import ModelError

Quantization = Literal["int8", "int4", "awq", "gptq"]


class Grid(NamedTuple):
    """How weights are quantised on loading."""

    bits: int
    group: int  # inputs that share a scale; at 4 bits, an offset too


GRIDS = {"int8": Grid(8, 64), "int4": Grid(4, 32)}
OUTPUT_GRID = GRIDS["int8"]  # under either: 4 bits cost the output layer too much
ROW_ALIGNMENT = 64  # bytes of codes
LARGEST_GROUP = 128


def checkpoint_quantization(config: Mapping[str, Any]) -> Quantization | None:
    """The checkpoint's own format, if it is one that the runtime reads."""
    stated = config.get("quantization_config") or {}
    method, version = stated.get("quant_method"), str(stated.get("version") or stated.get("format") or "gemm")
    if stated.get("bits") != 4:
        return None
    if method == "awq" and version.lower() == "gemm":
        return "awq"
    if method == "gptq" and gptq_format(stated) in ("gptq", "gptq_v2"):
        return "gptq"
    return None


def gptq_format(stated: Mapping[str, Any]) -> str:
    """From a quantization_config, where it has an older and a newer name."""
    return str(stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()


def resolve_quantization(config: Mapping[str, Any], asked: Quantization | None) -> Quantization | None:
    stored = checkpoint_quantization(config)
    if asked is None or asked == stored:
        return stored
    if config.get("quantization_config"):
        raise ModelError(
            f"The checkpoint is already quantised, and not as {asked}. Leave quantization unset."
        )
    if asked not in GRIDS:
        raise ModelError(f"The checkpoint is not in the {asked} format. Choose one that is, or int4 or int8.")
    return asked


def loaded_shapes(
    config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> Mapping[str, tuple[int, ...]]:
    """Kernels take groups that are powers of two, so a packed checkpoint's larger one gets several scales."""
    if not (method := checkpoint_quantization(config)):
        return shapes
    loaded = dict(shapes)
    for name, words in shapes.items():
        scales = name.removesuffix("qweight") + "scales"
        if name.endswith("qweight") and len(words) == len(stored := shapes.get(scales, ())) == 2:
            inputs = words[0] * (8 if method == "gptq" else 1)
            group = math.gcd(inputs // (stored[0] or 1), LARGEST_GROUP)
            loaded[scales] = (inputs // group, stored[1])
    return loaded


def tensor_bytes(name: str, shape: tuple[int, ...], width: int, grid: Grid | None) -> int:
    """Once loaded. `width` is the bytes in a floating-point weight."""
    count = math.prod(shape)
    # A checkpoint's packed zero points become an offset beside each scale.
    packed = {"qweight": 4, "g_idx": 4, "qzeros": 0, "scales": 2 * width}
    if (each := packed.get(name.rpartition(".")[2])) is not None:
        return count * each
    if grid is None or len(shape) < 2:
        return count * width
    inputs = shape[-1] or 1
    count = count // inputs * (inputs + -inputs % (math.lcm(ROW_ALIGNMENT, grid.group) * 8 // grid.bits))
    return count * grid.bits // 8 + count // grid.group * width * (2 if grid.bits == 4 else 1)
