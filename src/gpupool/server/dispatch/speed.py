"""How fast an engine is, learned from the tasks that it runs. No I/O."""

from typing import NamedTuple

_CROWDING = 0.1  # how much longer a step takes for each further sequence in it
_WEIGHT = 0.3  # of the newest sample
_OUTLIER = 3.0  # a sample counts as at most this many times the estimate: it may have been kept waiting


def slowdown(sequences: float) -> float:
    """A step's time with that many sequences in it, in steps of one."""
    return 1 + _CROWDING * max(sequences - 1, 0)


class Speed(NamedTuple):
    """In seconds for each token. Zero until it is measured."""

    decode: float = 0.0  # with one sequence in the step
    prefill: float = 0.0

    def blend(self, sample: "Speed") -> "Speed":
        return Speed(*map(_blend, self, sample))


def _blend(estimate: float, sample: float) -> float:
    if not (estimate and sample):
        return estimate or sample
    return estimate + _WEIGHT * (min(sample, _OUTLIER * estimate) - estimate)
