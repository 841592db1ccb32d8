"""Reads the 4-bit matrices of AWQ and GPTQ checkpoints. In both, weight = (code - zero point) * scale."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from gpupool.errors import ModelError
from gpupool.modelspec.quantization import LARGEST_GROUP, gptq_format
from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.quantized import Quantized

IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word holds each of its eight columns


def read_packed(
    checkpoint: Checkpoint, owner: str, stated: Mapping[str, Any], dtype: torch.dtype, device: torch.device
) -> Quantized:
    """`owner` is the prefix of the matrix's tensors, and `stated` the model's quantization_config."""
    try:
        words, zero_words, scales = (
            checkpoint.read(owner + part).to(device) for part in ("qweight", "qzeros", "scales")
        )
        order = None
        if stated["quant_method"] == "awq":
            codes, zeros = _nibbles(words, AWQ_ORDER).T, _nibbles(zero_words, AWQ_ORDER)
        else:
            codes, zeros = _nibbles(words.T, IN_ORDER), _nibbles(zero_words, IN_ORDER)
            if gptq_format(stated) != "gptq_v2":
                zeros = (zeros + 1) & 15  # the first format stores them less one
            if stated.get("desc_act"):  # inputs were grouped by importance, and g_idx gives each one's group
                order = checkpoint.read(owner + "g_idx").to(device).argsort(stable=True)
                codes = codes[:, order]
        offsets = (8 - zeros) * scales.float()

        # As `loaded_shapes` counts them.
        stored = stated["group_size"] if len(scales) > 1 else codes.shape[1]
        group = math.gcd(stored, LARGEST_GROUP)
        scales, offsets = (
            part.T.to(dtype).repeat_interleave(stored // group, dim=1)[:, : math.ceil(codes.shape[1] / group)]
            for part in (scales, offsets)
        )
        if scales.shape != (len(codes), math.ceil(codes.shape[1] / group)):
            raise ValueError("its scales do not match its codes")
    except torch.OutOfMemoryError:
        raise
    except (KeyError, ValueError, IndexError, RuntimeError) as error:
        raise ModelError(
            f"{owner}qweight in {checkpoint.folder} is not as config.json states ({error!r}). "
            "Download the model again."
        ) from error
    return replace(Quantized.pack(4, group, codes - 8, scales, offsets), order=order)


def _nibbles(words: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """int32 [rows, words] to int8 [rows, 8 * words]."""
    return torch.stack([(words >> 4 * nibble & 15).to(torch.int8) for nibble in order], dim=2).flatten(1)
