"""The counter-based generator behind every draw. It is integer arithmetic, so all devices agree."""

import struct
from collections.abc import Sequence
from hashlib import blake2b

import torch

from gpupool.runtime.device import upload


def draw_key(seed: int, choice: int, position: int) -> tuple[int, int]:
    """Two signed 32-bit words that stand for one draw."""
    counter = struct.pack("<3Q", seed % 2**64, choice, position)
    return struct.unpack("<2i", blake2b(counter, digest_size=8).digest())


def gumbel_noise(keys: Sequence[tuple[int, int]], vocabulary: int, device: torch.device) -> torch.Tensor:
    """Float32 [keys, vocabulary]. The argmax of logits plus this noise is a draw from their softmax.

    Unlike a search of the cumulative distribution, the draw survives a rounding error in the logits unless
    two tokens nearly tie.
    """
    words = upload(keys, torch.int32, device)
    bits = _mix(torch.arange(vocabulary, dtype=torch.int32, device=device) ^ words[:, :1])
    bits = _mix(bits.add_(words[:, 1:]))
    # Winners have the uniforms nearest 0, which is where float32 is finest.
    uniform = bits.bitwise_and_(2**31 - 1).float().add_(0.5).mul_(-(2.0**-31)).clamp_(min=2.0**-24 - 1)
    return uniform.log1p_().neg_().log_().neg_()


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finaliser, in place. The masks make torch's signed shifts unsigned."""
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    bits *= 0x85EBCA6B - 2**32
    bits ^= (bits >> 13).bitwise_and_(0x7FFFF)
    bits *= 0xC2B2AE35 - 2**32
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    return bits
