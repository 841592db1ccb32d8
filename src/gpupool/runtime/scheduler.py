"""Decides which sequences step next: continuous batching, chunked prefill and preemption. No tensors."""

from collections import deque
from dataclasses import dataclass

from gpupool.runtime.pages import PagedKVCache, pages_for
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.step import Span, Step

SCORED_ROWS = 128  # prompt positions scored in one step: each takes a whole vocabulary of logits


@dataclass(frozen=True)
class Plan:
    step: Step
    sequences: list[Sequence]  # one for each span


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own.

    Steps run in the order planned. So a page can be shared as soon as a step that fills it is planned, and
    handed on while a step that uses it is still in flight.
    """

    def __init__(self, cache: PagedKVCache, max_batch: int, step_rows: int, depth: int = 1) -> None:
        self.cache = cache
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.cache_hits = self.cache_misses = self.preemptions = 0
        self._max_batch = max_batch
        self._step_rows = step_rows
        self._depth = depth

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.truncate(sequence.table, 0)

    def cut_back(self, sequence: Sequence, length: int) -> None:
        """Forget all tokens past `length`, as for a rejected draft. The sequence must not be in flight."""
        sequence.computed = self.cache.truncate(sequence.table, min(sequence.computed, length - 1))
        sequence.table.drop_tokens(length)
        sequence.logits_from = min(sequence.logits_from, length - 1)

    def restart(self) -> None:
        """Trust no page, after a step that did not finish. Every sequence is prefilled again."""
        while self.running:
            self._preempt()
        self.cache.forget()

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a step in flight is collected."""
        plan = Plan(Step([], []), [])
        # Each step in flight takes its share of the sequences, so that every stage of a ring has work.
        share = -(-min(len(self.running) + len(self.waiting), self._max_batch) // self._depth)
        scored = index = 0
        while (
            len(plan.sequences) < share and len(plan.step.tokens) < self._step_rows and scored < SCORED_ROWS
        ):
            if index == len(self.running) and not self._admit():
                break
            sequence = self.running[index]
            index += 1
            if sequence.in_flight:
                continue
            if not self._make_room(sequence):
                break
            span = self._advance(sequence, self._step_rows - len(plan.step.tokens), SCORED_ROWS - scored)
            scored += max(span.outputs - 1, 0)
            plan.sequences.append(sequence)
            plan.step.spans.append(span)
            plan.step.tokens.extend(sequence.tokens[span.start : span.start + span.length])
        return plan if plan.sequences else None

    def _admit(self) -> bool:
        """A sequence starts only when all its tokens fit, so that no prefill is begun in vain."""
        if not self.waiting or self.waiting[0].in_flight or len(self.running) == self._max_batch:
            return False
        sequence = self.waiting[0]
        found = self.cache.open(sequence.table, reusable=sequence.logits_from)
        if found is None:
            return False
        sequence.computed = found
        if sequence.cached is None:
            prompt = len(sequence.request.prompt)
            sequence.cached = min(found, prompt)
            self.cache_hits += sequence.cached
            self.cache_misses += prompt - sequence.cached
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        while not self.cache.grow(sequence.table):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        victim = self.running.pop()
        victim.computed = self.cache.truncate(victim.table, 0)
        self.waiting.appendleft(victim)
        self.preemptions += 1
        return victim

    def _advance(self, sequence: Sequence, rows: int, outputs: int) -> Span:
        start = sequence.computed
        end = min(len(sequence.tokens), start + rows, sequence.logits_from + outputs)
        span = Span(
            start, end - start, sequence.table.pages[: pages_for(end)], max(end - sequence.logits_from, 0)
        )
        sequence.computed = end
        sequence.logits_from = max(sequence.logits_from, end)
        self.cache.seal(sequence.table, end)
        return span
