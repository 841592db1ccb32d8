"""What workers hold of the pool's models, and how much of their memory that leaves. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpupool.protocol.assignments import Capacity
from gpupool.protocol.rings import BlockRange


class Holding(NamedTuple):
    worker: str
    card: int
    layers: BlockRange | None  # None: the whole model
    bytes: int
    spills: bool = False  # it takes all of the card, and RAM for the rest


class Room:
    """Memory that is spoken for: firmly, or by a model that its worker loads and puts out on demand."""

    def __init__(self) -> None:
        self._taken: dict[str, list[tuple[str, Holding, bool]]] = defaultdict(list)  # by worker

    def take(self, name: str, holdings: Iterable[Holding], *, firm: bool = True) -> None:
        for holding in holdings:
            if (name, holding, firm) not in self._taken[holding.worker]:
                self._taken[holding.worker].append((name, holding, firm))

    def free(self, worker: str, capacity: Capacity, name: str, *, firm_only: bool = False) -> dict[int, int]:
        """By card, the bytes that the model of that name could have, with what it has taken itself."""
        free = {card.number: card.memory_bytes + card.beyond_cap_bytes for card in capacity.cards}
        allowed = sum(free.values()) if capacity.cap_bytes is None else capacity.cap_bytes
        for other, holding, firm in self._taken.get(worker, ()):
            if other != name and (firm or not firm_only) and holding.card in free:
                free[holding.card] -= holding.bytes + capacity.overhead_bytes
                allowed -= holding.bytes
        for card in sorted(free, key=lambda each: -free[each]):  # the owner's cap is on all of them together
            free[card] = max(min(free[card], allowed), 0)
            allowed -= free[card]
        return free
