"""How many tasks the owner lets a lending machine take, and how soon after each other. No I/O."""

import math
from collections import deque
from fractions import Fraction

from gpupool.config.load_control import LoadControlConfig
from gpupool.protocol.events import Failed

HOUR = 3600.0


class Quota:
    """Each `now` is in seconds, on a clock that never goes back."""

    def __init__(self, rules: LoadControlConfig) -> None:
        self._rules = rules
        self._taken: deque[float] = deque(maxlen=rules.max_jobs_per_hour)  # when, for the latest tasks
        self._rested_at = -math.inf
        self._rate = Fraction(str(rules.acceptance_rate))
        self._offers = 0

    def rest(self, now: float) -> Failed | None:
        """The refusal that any task would get now."""
        limit = self._rules.max_jobs_per_hour
        next_turn = self._taken[0] + HOUR if limit and len(self._taken) == limit else -math.inf
        if (wait := max(next_turn, self._rested_at) - now) <= 0:
            return None
        if next_turn >= self._rested_at:
            why = f"has taken its {limit} tasks for this hour (load_control.max_jobs_per_hour)"
        else:
            why = "rests after a task (load_control.cooldown_seconds)"
        return Failed("declined", f"The machine {why}.", retry_after=wait)

    def take(self, now: float) -> Failed | None:
        """Count an offered task as taken, or refuse it. Refusals by rate are spread evenly, not drawn."""
        if refusal := self.rest(now):
            return refusal
        self._offers += 1
        if math.ceil(self._offers * self._rate) == math.ceil((self._offers - 1) * self._rate):
            return Failed("declined", "The machine takes only some tasks (load_control.acceptance_rate).")
        self._taken.append(now)
        return None

    def ended(self, now: float) -> None:
        self._rested_at = now + self._rules.cooldown_seconds
