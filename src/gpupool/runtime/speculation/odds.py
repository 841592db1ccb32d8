"""How often the guesses from one source have come true in one answer."""

from collections.abc import Sequence

_PRIOR_WEIGHT = 6.0  # guesses
_TRUST_WEIGHT = 2.0  # hits
_MEMORY = 0.97  # of the evidence, after each guess


class Odds:
    """Guesses come in grades, each with a prior. Misses in one grade cast doubt on the others too.

    Old evidence fades, since an answer can turn from copying to inventing.
    """

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits, self._guesses = [0.0] * len(priors), [0.0] * len(priors)
        self._all_hits = self._all_guesses = self._expected_hits = 0.0

    def chance(self, grade: int) -> float:
        trust = min((self._all_hits + _TRUST_WEIGHT) / (self._expected_hits + _TRUST_WEIGHT), 1)
        return _blend(self._hits[grade], self._guesses[grade], self._priors[grade] * trust)

    def overall(self, prior: float) -> float:
        """The chance of a guess whose grade is not known yet."""
        return _blend(self._all_hits, self._all_guesses, prior)

    def count(self, grade: int, *, hit: bool) -> None:
        self.fade()
        self._hits[grade] = _MEMORY * self._hits[grade] + hit
        self._guesses[grade] = _MEMORY * self._guesses[grade] + 1
        self._all_hits += hit
        self._all_guesses += 1
        self._expected_hits += self._priors[grade]

    def fade(self) -> None:
        self._all_hits *= _MEMORY
        self._all_guesses *= _MEMORY
        self._expected_hits *= _MEMORY


def _blend(hits: float, guesses: float, prior: float) -> float:
    return (hits + _PRIOR_WEIGHT * prior) / (guesses + _PRIOR_WEIGHT)
