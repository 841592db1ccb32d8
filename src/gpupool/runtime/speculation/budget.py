"""The rule for a draft's length: a row is added while the token that it may bring is worth its time."""

from gpupool.runtime.speculation.prices import Price

_PAST_STEPS = 3  # how much the recent pace counts, beside this step's, in a token's worth


class Budget:
    """Of one step. A token is worth the time that one takes on average, so good drafts raise the bar."""

    def __init__(self, price: Price, sequences: int, rows: int, speedup: float = 1.0) -> None:
        """`sequences` all wait for the step, `rows` are free in it, and drafts lately gave `speedup`."""
        self.price = price
        self.rows = rows
        self._seconds = price.step * (1 + _PAST_STEPS)
        self._tokens = sequences * (1 + _PAST_STEPS * speedup)

    def gain(self, chance: float) -> float:
        """The seconds that a row saves, if its token is taken with this chance."""
        return chance * self._seconds / self._tokens - self.price.row

    def take(self, chance: float) -> bool:
        if self.rows <= 0 or self.gain(chance) <= 0:
            return False
        self.rows -= 1
        self._tokens += chance
        self._seconds += self.price.row
        return True

    def spend(self, seconds: float) -> None:
        self._seconds += seconds
