"""The interface of an engine that holds only some of a model's layers."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from gpupool.protocol.rings import Ring, RingReport


@runtime_checkable
class RingMember(Protocol):
    """No call blocks. The engine may call `send` and `report` from any thread."""

    def join(
        self, ring: Ring, index: int, send: Callable[[bytes], None], report: Callable[[RingReport], None]
    ) -> None:
        """Take a place in a ring, and leave any earlier one. `send` passes a hop to the next member."""

    def leave(self) -> None:
        """Be in no ring. Here, as when its ring breaks or changes, a head ends its tasks as "interrupted"."""

    def receive(self, hop: bytes) -> None:
        """Take a hop from the member before. It names its epoch, and may be late or malformed."""
