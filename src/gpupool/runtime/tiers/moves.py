"""What a step asks of the tiers, and what they answer. No tensors."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

MOST_WANTED = 256  # pages in one step
BACKLOG_BYTES = 128 << 20  # of pages that wait in RAM for the disk


class Tier(IntEnum):
    """Where a page that has left the device lies. The higher is the slower."""

    RAM = 1
    DISK = 2


class Move(NamedTuple):
    page: int
    hash: bytes  # of the salt and the tokens that the page holds, or is to hold


class Moves(NamedTuple):
    """They are made before the step's own work. A step that wants pages has no other work."""

    evicted: Sequence[Move] = ()  # to be saved, since the step overwrites them
    wanted: Sequence[Move] = ()  # to be restored, in a prompt's order
    patient: bool = False  # no stream is running, so the step may wait for the disk rather than lose pages


class Receipt(NamedTuple):
    tiers: Sequence[Tier] = ()  # where each wanted page came from, up to the first miss
    seconds: float = 0.0

    def then(self, later: "Receipt") -> "Receipt":
        """For the layers of both: a page is back only if each had it, and came from the slower tier."""
        return Receipt(list(map(max, self.tiers, later.tiers)), self.seconds + later.seconds)
