"""Memory for packed weights: large slabs, kept apart from the heap that loading churns."""

import numpy as np
import torch

_SLAB_BYTES = 64 << 20  # more than any allocator serves from its heap
_ALIGNMENT = 64  # a cache line


class Arena:
    """Small matrices share slabs, so that they too lie on huge pages, which numpy asks for on Linux.

    A slab takes RAM only where it is written, and is freed with the last piece of it.
    """

    def __init__(self) -> None:
        self._free = _slab(0)

    def take(self, size: int) -> torch.Tensor:
        """`size` bytes, not cleared."""
        if size > _SLAB_BYTES // 4:
            return _slab(size)
        if size > len(self._free):
            self._free = _slab(_SLAB_BYTES)
        piece, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return piece

    def keep(self, vector: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """A copy. The original, left on the heap, would pin the freed matrices around it."""
        kept = self.take(dtype.itemsize * len(vector)).view(dtype)
        kept.numpy()[:] = vector.detach().to(dtype).numpy()
        return kept


def _slab(size: int) -> torch.Tensor:
    memory = torch.from_numpy(np.empty(size + _ALIGNMENT, dtype=np.uint8))
    start = -memory.data_ptr() % _ALIGNMENT
    return memory[start : start + size]
