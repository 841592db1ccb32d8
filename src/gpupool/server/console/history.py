"""The last hour's traffic, and the points of its charts. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpupool.server.bus import Served

TICK = 2  # seconds that a sample covers
POINTS = 60
SHORTEST_SPAN = TICK * POINTS
KEPT_SECONDS = 3600


class Point(Struct, frozen=True):
    at: int  # its start, in Unix seconds
    tokens: int
    tokens_per_second: float
    requests: int
    recoveries: int
    median_seconds: float | None  # of the wait for a first token. None: no answer began
    p95_seconds: float | None


class Chart(Struct, frozen=True):
    step_seconds: int
    points: list[Point]  # the last is still filling
    whole: Point


class History:
    def __init__(self) -> None:
        self._ticks: dict[int, list[Served]] = {}  # by their start: one sample from each busy replica

    def add(self, sample: Served, now: float) -> None:
        self._ticks.setdefault(sample.at, []).append(sample)
        while self._ticks and (oldest := next(iter(self._ticks))) < now - KEPT_SECONDS:
            del self._ticks[oldest]

    def chart(self, seconds: int, now: float) -> Chart:
        """Points begin on multiples of their length, so that they hold still as time passes."""
        step, end = seconds // SHORTEST_SPAN * TICK, int(now) // TICK * TICK
        last = (end - 1) // step * step
        starts = range(last - (POINTS - 1) * step, last + 1, step)
        points = [self._point(start, min(start + step, end)) for start in starts]
        return Chart(step, points, self._point(starts[0], end))

    def _point(self, start: int, end: int) -> Point:
        samples = [sample for at in range(start, end, TICK) for sample in self._ticks.get(at, ())]
        tokens, waits = sum(sample.tokens for sample in samples), _merged(samples)
        return Point(
            start,
            tokens,
            tokens / (end - start),
            sum(sample.requests for sample in samples),
            sum(sample.recoveries for sample in samples),
            quantile(waits, 0.5),
            quantile(waits, 0.95),
        )


def _merged(samples: Iterable[Served]) -> list[tuple[float, int]]:
    counts: Counter[float] = Counter()
    for sample in samples:
        counts.update(dict(sample.first_tokens))
    return sorted(counts.items())


def quantile(buckets: Sequence[tuple[float, int]], share: float) -> float | None:
    """As Prometheus estimates it. Each bucket is a bound, and how many values were at most that."""
    if not buckets or not buckets[-1][1]:
        return None
    rank, floor, below = share * buckets[-1][1], 0.0, 0
    for bound, count in buckets:
        if count >= rank and not math.isinf(bound):
            return floor + (bound - floor) * (rank - below) / (count - below)
        if not math.isinf(bound):
            floor, below = bound, count
    return floor
