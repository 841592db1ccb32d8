"""Whether restoring pages would be quicker than a prefill, by what each has lately taken. No I/O."""

from collections import deque
from collections.abc import Sequence

from gpupool.runtime.step import PAGE_SIZE
from gpupool.runtime.tiers.moves import Receipt, Tier

_PREFILL_ROWS = 8192  # about how many the average remembers
_NOISE = 0.005  # seconds. A smaller loss cannot be measured
_SAMPLES, _LEAST_SAMPLES = 8, 3
_STALE = 300.0  # seconds after which a tier that was too slow gets another try


class _Quickest:
    """The least of the latest times, since whatever else the machine does only adds to one. At first, 0."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)

    def add(self, seconds: float, now: float) -> None:
        self._samples.append((seconds, now))

    def seconds(self, now: float) -> float:
        fresh = [seconds for seconds, when in self._samples if now - when < _STALE]
        return min(fresh) if len(fresh) >= _LEAST_SAMPLES else 0.0


class Costs:
    def __init__(self, pages_per_trip: int) -> None:
        self._pages_per_trip = pages_per_trip
        self._rows = self._seconds = 0.0  # of prefills. Sums, since a card's step may be paid for by the next
        self._page = {tier: _Quickest() for tier in Tier}
        self._trip = _Quickest()  # round a ring, beside the members' own work

    def prefilled(self, rows: int, seconds: float) -> None:
        kept = _PREFILL_ROWS / (_PREFILL_ROWS + rows)
        self._rows = self._rows * kept + rows
        self._seconds = self._seconds * kept + seconds

    def restored(self, expected: Tier, receipt: Receipt, seconds: float, now: float) -> None:
        """`seconds` passed between the step's planning and its receipt."""
        if receipt.tiers:
            expected = max(receipt.tiers)
        self._page[expected].add(receipt.seconds / max(len(receipt.tiers), 1), now)
        self._trip.add(max(seconds - receipt.seconds, 0), now)

    def worth_restoring(self, tiers: Sequence[Tier], now: float) -> int:
        """How many of these pages, from the first, save the most time. Before any prefill, all."""
        if not self._rows:
            return len(tiers)
        prefill = PAGE_SIZE * self._seconds / self._rows
        gain = {tier: prefill - page.seconds(now) for tier, page in self._page.items()}
        trip, saved, best, count = self._trip.seconds(now), 0.0, 0.0, 0
        for index, tier in enumerate(tiers):
            saved += gain[tier] - (0 if index % self._pages_per_trip else trip)
            if saved >= best - _NOISE:
                best, count = max(best, saved), index + 1
        return count
