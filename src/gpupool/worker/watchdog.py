"""Telling an engine that is stuck from one that is in a long prefill. No I/O."""

from collections.abc import Sequence

from gpupool.protocol.timing import Timing


class Watchdog:
    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self.reset()

    def reset(self) -> None:
        """The engine has made progress."""
        self._beats = 0
        self._longest = 0  # never falls meanwhile: the time spent on a task counts even if it is cancelled

    def beat(self, lengths: Sequence[int]) -> bool:
        """Whether the engine is stuck, given the length in tokens of each task that it has."""
        if not lengths:
            self.reset()
            return False
        self._beats += 1
        self._longest = max(self._longest, *lengths)
        timing = self._timing
        return self._beats > timing.beats(timing.stuck + self._longest * timing.stuck_per_token)
