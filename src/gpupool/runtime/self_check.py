"""Compares a tuned shard with a plain one, on a card that its kernels may never have run on."""

from array import array

import torch

from gpupool.runtime.modules import Matrix
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.step import Span, Step

PAGES = 10
# Of the change that the layers make to their input. Rounding in bfloat16 gives about 0.01; a fault, about 1.
TOLERANCE = 0.1


class KernelMismatch(Exception):
    pass


@torch.inference_mode()
def check_shard(tuned: ModelShard, plain: ModelShard, hidden_size: int) -> None:
    """Runs a step of each size that has kernels of its own, and raises if the two disagree."""
    first, second = array("i", [5, 2, 7, 0, 3]), array("i", [6, 1])
    generator = torch.Generator().manual_seed(0)
    for name, spans in {
        "prefill": [Span(0, 50, first), Span(0, 19, second)],
        "chunked prefill": [Span(19, 1, second), Span(50, 23, first)],
        "decoding": [Span(73, 1, first), Span(20, 2, second)],
        "a long prefill": [Span(0, 150, array("i", range(PAGES)))],  # quantised weights are unpacked for it
    }.items():
        step = Step(spans, [])
        # Small, as embeddings are, so that rounding the input does not hide what the layers add to it.
        hidden = (torch.randn(len(step.layout.positions), hidden_size, generator=generator) / 64).to(
            tuned.device
        )
        expected = plain.forward(step, hidden)
        error = float((tuned.forward(step, hidden) - expected).norm() / (expected - hidden).norm())
        if not error < TOLERANCE:
            raise KernelMismatch(f"{name} differs from the plain path by {error:.0%}")


@torch.inference_mode()
def check_output(
    tuned: Matrix, plain: Matrix, hidden_size: int, dtype: torch.dtype, on: torch.device
) -> None:
    """The same for a quantised output layer, whose size and bits give it kernels of its own."""
    generator = torch.Generator().manual_seed(0)
    for rows in (1, 24, 150):
        states = torch.randn(rows, hidden_size, generator=generator).to(on, dtype)
        expected = plain(states).float()
        error = float((tuned(states) - expected).norm() / expected.norm())
        if not error < TOLERANCE:
            raise KernelMismatch(f"the output layer differs from the plain path by {error:.0%}")
