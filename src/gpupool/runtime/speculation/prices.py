"""What a step and one more row in it cost, as measured on this device and over these links."""

from collections import defaultdict, deque
from statistics import median, median_high
from typing import NamedTuple

_STALE = 512  # steps. Else one bad reading could end all drafts, and with them all new readings
_UNMEASURED = 0.5  # of an average row's time, which one more row is taken to cost
_CAUTION = 1.1  # so that a draft that would barely pay is not sent on a lucky reading
_LEAST = 0.005  # of a step's time, below which a row's is lost in noise


class Price(NamedTuple):
    """In seconds."""

    step: float
    row: float


class _Readings:
    def __init__(self) -> None:
        self.last: tuple[int, float] | None = None  # rows and seconds, as are the next
        self.decodes: deque[tuple[int, float]] = deque(maxlen=5)
        self.slopes: deque[float] = deque(maxlen=21)
        self.age = 0  # steps since the latest slope


class Prices:
    """A row is nearly free in a small batch and dear in a large one, so each size is measured on its own.

    A row's time comes from differences between neighbouring steps, in which a machine's drift cancels.
    """

    def __init__(self) -> None:
        self._by_size: defaultdict[int, _Readings] = defaultdict(_Readings)

    def record(self, sequences: int, rows: int, seconds: float, *, prefill: bool) -> None:
        readings = self._by_size[sequences.bit_length()]
        readings.age += 1
        if readings.age > _STALE:
            readings.slopes.clear()
        if readings.last and rows != readings.last[0]:
            readings.slopes.append((seconds - readings.last[1]) / (rows - readings.last[0]))
            readings.age = 0
        readings.last = rows, seconds
        if not prefill:
            readings.decodes.append(readings.last)

    def of(self, sequences: int) -> Price | None:
        """For a step with a row for each sequence. None until a step of about that size has been timed."""
        readings = self._by_size[sequences.bit_length()]
        if not readings.decodes:
            return None
        average = min(seconds / rows for rows, seconds in readings.decodes)
        row = min(median_high(readings.slopes), average) if readings.slopes else _UNMEASURED * average
        step = median(seconds - max(row, 0) * (rows - sequences) for rows, seconds in readings.decodes)
        return Price(step, max(_CAUTION * row, _LEAST * step))
