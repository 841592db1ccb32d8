"""Guesses from a sequence's own n-grams: what followed its last tokens before may follow them again."""

from collections.abc import Sequence

from gpupool.runtime.speculation.odds import Odds

# The chance of a guess, until the answer shows better, by the length of the match that it rests on.
_PRIORS = (0.2, 0.4, 0.55, 0.7, 0.8, 0.9)
_LONGEST = len(_PRIORS)
_MOST_SCORED = 64  # tokens, of those that came since the last look


class Lookup:
    """Each guess is scored when its token comes, drafted or not. So the odds stay fresh at no cost."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = "".join(map(chr, tokens))  # a character for each token: `str` searches quickly
        self._odds = Odds(_PRIORS)
        self._matched = 0  # so many of the last tokens also stand just before `_source`
        self._source = 0
        self._search()

    def follow(self, tokens: Sequence[int]) -> None:
        """`tokens` go on from those of the last call."""
        if skipped := tokens[len(self._text) : -_MOST_SCORED]:
            self._text += "".join(map(chr, skipped))
            self._matched = 0
        for letter in map(chr, tokens[len(self._text) :]):
            hit = bool(self._matched) and self._text[self._source] == letter
            if self._matched:
                self._odds.count(self._matched - 1, hit=hit)
            self._text += letter
            self._matched = min(self._matched + 1, _LONGEST) if hit else 0
            self._source += hit
            self._search()

    def guess(self, ahead: int) -> tuple[int, float]:
        """The token so far past the next, and its chance if those before it are right. 0: it has no idea."""
        if not self._matched:
            return 0, 0.0
        period = len(self._text) - self._source
        token = ord(self._text[self._source + ahead % period])
        return token, self._odds.chance(min(self._matched + ahead, _LONGEST) - 1)

    def _search(self) -> None:
        """Move to a longer match, if there is one. The latest of equals is the likeliest."""
        text = self._text
        while self._matched < _LONGEST and (at := text.rfind(text[-self._matched - 1 :], 0, -1)) >= 0:
            self._matched += 1
            self._source = at + self._matched
