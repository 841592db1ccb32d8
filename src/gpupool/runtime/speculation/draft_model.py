"""Runs a small model ahead of the real one, on pages of its own."""

import math
from collections.abc import Sequence as Tokens
from dataclasses import replace

import torch

from gpupool.runtime.executor import Executor
from gpupool.runtime.pages import PagedKVCache, pages_for
from gpupool.runtime.runner import RunnerInfo
from gpupool.runtime.sampler import choose
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.speculation.odds import Odds
from gpupool.runtime.step import Span, Step

# The chance of a guess, until the answer shows better: of any, and by fifths of the model's own confidence.
_ANY, _BY_CONFIDENCE = 0.75, (0.25, 0.4, 0.6, 0.8, 0.95)


class Shadow:
    """A sequence as the draft model sees it: its `known` tokens, then a guess for each of `_grades`.

    Its draws have the sequence's own noise and penalties, so that the two models agree under sampling too.
    """

    def __init__(self, sequence: Sequence) -> None:
        self.copy = Sequence(replace(sequence.request, generated=sequence.generated, mask=None))
        self.known = len(sequence.tokens)
        self.opened = False
        self._odds = Odds(_BY_CONFIDENCE)
        self._grades: list[int] = []

    @property
    def outlook(self) -> float:
        """The chance of a guess that is yet to be made."""
        return self._odds.overall(_ANY)

    @property
    def ready(self) -> int:
        """How many guesses it has."""
        return len(self._grades)

    @property
    def unread(self) -> int:
        """The rows that its next guess takes."""
        return len(self.copy.tokens) - self.copy.computed

    def guess(self, ahead: int) -> tuple[int, float]:
        """The token so far past the next, and its chance if those before it are right."""
        return self.copy.tokens[self.known + ahead], self._odds.chance(self._grades[ahead])

    def reach(self) -> float:
        """The chance that all its guesses are right."""
        return math.prod(map(self._odds.chance, self._grades))

    def add(self, token: int, confidence: float) -> None:
        self.copy.tokens.append(token)
        grades = len(_BY_CONFIDENCE)
        self._grades.append(min(int(confidence * grades), grades - 1))

    def score(self, tokens: Tokens[int]) -> int:
        """Take the sequence's tokens as known. Gives how many of them the copy has right."""
        agreed, self.known = self.known, len(tokens)
        while agreed < len(tokens) and self._grades:
            hit = self.copy.tokens[agreed] == tokens[agreed]
            self._odds.count(self._grades.pop(0), hit=hit)
            if not hit:
                self._grades.clear()
                return agreed
            agreed += 1
        if agreed < len(tokens):
            self._odds.fade()  # so that it is tried again
        return agreed


class DraftModel:
    def __init__(self, executor: Executor, cache: PagedKVCache, info: RunnerInfo, vocabulary: int) -> None:
        """`vocabulary` is the real model's, which may be padded to another size than this one's."""
        self.cache = cache
        self._executor = executor
        self._info = info
        self._vocabulary = vocabulary

    def follow(self, shadow: Shadow, tokens: Tokens[int]) -> None:
        """Bring a shadow up to its sequence. Guesses past the tokens stay, if all before them were right."""
        copy, agreed = shadow.copy, shadow.score(tokens)
        if agreed < len(tokens):
            copy.computed = min(copy.computed, agreed)
            copy.table.drop_tokens(agreed)
            copy.tokens.extend(tokens[agreed:])
        if not shadow.opened and (found := self.cache.open(copy.table, shadow.known - 1)) is not None:
            shadow.opened, copy.computed = True, self.cache.truncate(copy.table, found)

    def seat(self, shadow: Shadow) -> bool:
        """Give it pages for its next rows, if there are any. No shadow gives way to another."""
        copy = shadow.copy
        return shadow.opened and len(copy.tokens) <= self._info.context and self.cache.grow(copy.table)

    def release(self, shadow: Shadow) -> None:
        self.cache.truncate(shadow.copy.table, 0)

    def read(self, shadow: Shadow, rows: int) -> None:
        """Prefill fewer than all of a seated shadow's unread rows."""
        self._run([shadow], [rows]).sum().item()  # waits for a card, so that the caller can time this

    @torch.inference_mode()
    def guess(self, shadows: list[Shadow]) -> None:
        """Add a guess to each. They must be seated."""
        logits = self._run(shadows, [shadow.unread for shadow in shadows])
        scores = torch.nn.functional.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-math.inf)
        tokens = choose(scores, [shadow.copy for shadow in shadows]).clamp(min=0)
        confidences = scores.softmax(dim=1).amax(dim=1).nan_to_num(0)
        for shadow, token, confidence in zip(shadows, tokens.tolist(), confidences.tolist(), strict=True):
            shadow.add(token, confidence)

    def _run(self, shadows: list[Shadow], rows: list[int]) -> torch.Tensor:
        step, last_id = Step([], []), self._info.vocabulary - 1
        for shadow, count in zip(shadows, rows, strict=True):
            copy, start = shadow.copy, shadow.copy.computed
            step.spans.append(Span(start, count, copy.table.pages[: pages_for(start + count)], 1))
            step.tokens.extend(min(token, last_id) for token in copy.tokens[start : start + count])
        self._executor.submit(step)
        logits = self._executor.collect()
        for shadow, count in zip(shadows, rows, strict=True):
            shadow.copy.computed += count
            self.cache.seal(shadow.copy.table, min(shadow.copy.computed, shadow.known))
        return logits
