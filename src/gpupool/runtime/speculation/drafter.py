"""Decides when a draft model is worth running, and keeps it from ever costing much more than it saves."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpupool.runtime.sequence import Sequence
from gpupool.runtime.speculation.budget import Budget
from gpupool.runtime.speculation.draft_model import DraftModel, Shadow
from gpupool.runtime.speculation.prices import Prices

_ALLOWANCE = 0.02  # of the real model's time, which may go on drafts that fail
_FIRST_STEPS = 10  # of the real model, whose time the purse starts with
_MOST_SECONDS = 10.0  # in the purse
_FEW_ROWS = 8  # unread ones, which a guess takes along
_MOST_GUESSES = 64
_FAINT = 0.05  # a chance that is not worth even idle time


class Drafter:
    """The draft model's time comes from a purse, which is filled by what its drafts save.

    Odds alone would not do: each new answer starts with good ones, and with a prompt to prefill.
    """

    def __init__(self, model: DraftModel, chunk: int, clock: Callable[[], float], *, thrifty: bool) -> None:
        """It prefills `chunk` rows before a step at most. Unless `thrifty`, its time counts for nothing."""
        self.model = model
        self._chunk = chunk
        self._clock = clock
        self._thrifty = thrifty
        self._purse = 0.0
        self._first_steps = _FIRST_STEPS  # until a step has been timed
        self._prices = Prices()
        self._row_seconds = 0.0  # in a prefill
        self._shadows: dict[Sequence, Shadow] = {}

    def shadow(self, sequence: Sequence) -> Shadow:
        """Up to date."""
        if (shadow := self._shadows.get(sequence)) is None:
            shadow = self._shadows[sequence] = Shadow(sequence)
        self.model.follow(shadow, sequence.tokens)
        return shadow

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.model.release(shadow)

    def earn(self, step_seconds: float, saved_seconds: float) -> None:
        self._purse = min(self._purse + _ALLOWANCE * step_seconds + saved_seconds, _MOST_SECONDS)

    def catch_up(self, shadows: list[Shadow], budget: Budget) -> None:
        """Prefill for the first that is behind, if half the purse would see it through."""
        self._purse += self._first_steps * budget.price.step
        self._first_steps = 0
        if not self._pays(dict.fromkeys(shadows, 1.0), budget):
            return
        purse = self._purse if self._thrifty else math.inf
        for shadow in shadows:
            behind = shadow.unread > _FEW_ROWS
            if behind and 2 * shadow.unread * self._row_seconds < purse and self.model.seat(shadow):
                with self._paid():
                    self._read(shadow, self._chunk)
                return

    def guess(self, chances: dict[Shadow, float], budget: Budget) -> None:
        """One more guess for each, if that pays. `chances` are those of their guesses so far."""
        able = {
            shadow: chance
            for shadow, chance in chances.items()
            if shadow.unread <= _FEW_ROWS and budget.gain(chance * shadow.outlook) > 0
        }
        if (self._purse > 0 or not self._thrifty) and self._pays(able, budget):
            budget.spend(self._seconds(len(able)))
            with self._paid():
                self._guess(list(able))

    def use_wait(self, shadows: list[Shadow], budget: Budget, seconds: float) -> bool:
        """Do a little that fits into these seconds, which are free: prefill, or guess on. False: nothing."""
        if not self._pays(dict.fromkeys(shadows, 1.0), budget):
            return False
        for shadow in shadows:
            if shadow.unread > _FEW_ROWS and self._row_seconds and self.model.seat(shadow):
                if (rows := min(int(seconds / self._row_seconds), self._chunk)) < _FEW_ROWS:
                    return False
                self._read(shadow, rows)
                return True
        hopeful = [
            each
            for each in shadows
            if each.unread <= _FEW_ROWS and each.ready < _MOST_GUESSES and each.reach() > _FAINT
        ]
        return self._seconds(len(hopeful)) < seconds and self._guess(hopeful)

    def _pays(self, chances: dict[Shadow, float], budget: Budget) -> bool:
        gains = (budget.gain(chance * shadow.outlook) for shadow, chance in chances.items())
        return sum(max(gain, 0) for gain in gains) > (self._seconds(len(chances)) if self._thrifty else 0)

    def _seconds(self, shadows: int) -> float:
        return price.step if (price := self._prices.of(shadows)) else 0.0

    def _read(self, shadow: Shadow, most: int) -> None:
        rows, start = min(shadow.unread - 1, most), self._clock()
        self.model.read(shadow, rows)
        self._row_seconds = (self._clock() - start) / rows

    def _guess(self, shadows: list[Shadow]) -> bool:
        if not (seated := list(filter(self.model.seat, shadows))):
            return False
        rows, start = sum(shadow.unread for shadow in seated), self._clock()
        self.model.guess(seated)
        self._prices.record(len(seated), rows, self._clock() - start, prefill=False)
        return True

    @contextmanager
    def _paid(self) -> Iterator[None]:
        start = self._clock()
        yield
        self._purse -= self._clock() - start
