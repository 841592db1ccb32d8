"""Decides which sequences step next: continuous batching, chunked prefill and preemption. No tensors."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpupool.runtime.pages import PagedKVCache, pages_for
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.step import PAGE_SIZE, Span, Step
from gpupool.runtime.tiers.restorer import Restorer

SCORED_ROWS = 128  # prompt positions scored in one step: each takes a whole vocabulary of logits
BACKGROUND_SHARE = 8  # background work takes an eighth of a step at most, since an arrival waits for it


@dataclass(frozen=True)
class Plan:
    step: Step
    sequences: list[Sequence]  # one for each span
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)  # guesses, which end their spans


class _Line:
    """The sequences of one urgency, oldest first."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()


class Scheduler:
    """First come, first served, with background work last. When pages run out, the last gives up its own.

    Steps run in the order planned. So a page can be shared as soon as a step that fills it is planned, and
    handed on while a step that uses it is still in flight.
    """

    def __init__(
        self,
        cache: PagedKVCache,
        max_batch: int,
        step_rows: int,
        depth: int = 1,
        restorer: Restorer | None = None,
    ) -> None:
        self.cache = cache
        self.restorer = restorer or Restorer(cache)
        self.restorer.streams_running = lambda: self.running > 0
        self.reclaim: Callable[[], bool] = lambda: False  # has others give up some pages, if they can
        self.cache_hits = self.cache_misses = self.preemptions = 0
        self._urgent, self._background = _Line(), _Line()
        self._max_batch = max_batch
        self._step_rows = step_rows
        self._depth = depth

    @property
    def running(self) -> int:
        return len(self._urgent.running) + len(self._background.running)

    @property
    def waiting(self) -> int:
        return len(self._urgent.waiting) + len(self._background.waiting)

    def add(self, sequence: Sequence) -> None:
        self._line_of(sequence).waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        line = self._line_of(sequence)
        (line.running if sequence in line.running else line.waiting).remove(sequence)
        self.restorer.forget(sequence)
        self.cache.truncate(sequence.table, 0)

    def draft_room(self, plan: Plan) -> int:
        """How many rows of drafts a step may take."""
        rows = self._step_rows // (BACKGROUND_SHARE if plan.sequences[0].request.background else 1)
        return min(rows, SCORED_ROWS) - len(plan.step.tokens)

    def add_drafts(self, plan: Plan, drafts: Mapping[Sequence, list[int]]) -> None:
        """Lengthen the spans of sequences that await their next token, before the step is submitted.

        A draft is no part of its sequence's tokens, so no page is sealed for it. It takes a new page only
        if one is left for every running sequence.
        """
        spans, row = plan.step.spans, 0
        for index, (sequence, span) in enumerate(zip(plan.sequences, spans, strict=True)):
            table, row = sequence.table, row + span.length
            pages = len(table.pages) + max(self.cache.available - self.running, 0)
            if draft := drafts.get(sequence, [])[: pages * PAGE_SIZE - len(sequence.tokens)]:
                self.cache.grow(table, len(draft))
                length = span.length + len(draft)
                held = table.pages[: pages_for(span.start + length)]
                spans[index] = Span(span.start, length, held, span.outputs + len(draft))
                plan.step.tokens[row:row] = plan.drafts[sequence] = draft
                row += len(draft)

    def settle(self, sequence: Sequence) -> None:
        """After a draft was checked: keep the rows of the tokens that were taken, and free the others."""
        sequence.logits_from = len(sequence.tokens) - 1
        if sequence.computed:  # else it was preempted in flight
            sequence.computed = self.cache.truncate(sequence.table, sequence.logits_from)
            self.cache.seal(sequence.table, sequence.computed)

    def restart(self) -> None:
        """Trust no page, after a step that did not finish. Every sequence is prefilled again."""
        while self.running:
            self._preempt()
        self.restorer.abandon()
        self.cache.forget()

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a step in flight is collected."""
        plan = Plan(Step([], []), [])
        self._fill(plan, self._urgent, self._step_rows)
        if not self._urgent.waiting and all(span.length == 1 for span in plan.step.spans):
            self._fill(plan, self._background, max(self._step_rows // BACKGROUND_SHARE, 1))
        return plan if plan.sequences else None

    def _fill(self, plan: Plan, line: _Line, rows: int) -> None:
        # Each step in flight takes its share of the sequences, so that every stage of a ring has work.
        share = -(-min(self.running + self.waiting, self._max_batch) // self._depth)
        rows, scores, index = min(rows, self._step_rows - len(plan.step.tokens)), SCORED_ROWS, 0
        quotas = self._quotas(line, rows) if line is self._urgent else {}
        share -= len(plan.sequences)
        while share > 0 and rows > 0 and scores > 0:
            if index == len(line.running) and not self._admit(line):
                break
            sequence = line.running[index]
            index += 1
            if sequence.in_flight or quotas.get(sequence) == 0:
                continue
            if not self._make_room(sequence):
                break
            span = self._advance(sequence, min(rows, quotas.get(sequence, rows)), scores)
            share -= span.outputs > 0  # a prompt's chunks are in every step, and must not fill the share
            rows -= span.length
            scores -= max(span.outputs - 1, 0)
            if not sequence.stepped and sequence.request.label:
                plan.step.labels.add(sequence.request.label)
            sequence.stepped = True
            plan.sequences.append(sequence)
            plan.step.spans.append(span)
            plan.step.tokens.extend(sequence.tokens[span.start : span.start + span.length])

    def _quotas(self, line: _Line, rows: int) -> dict[Sequence, int]:
        """When a step cannot take all the work, half of it goes to those with the least left to do.

        So no stream or short prompt waits for a long one, and the oldest still has the other half.
        """
        if sum(len(each.tokens) - each.computed for each in line.running) <= rows:
            return {}
        while line.waiting and not _awaits_prefix(line.waiting[0], line.running) and self._admit(line):
            pass
        left = {each: len(each.tokens) - each.computed for each in line.running if not each.in_flight}
        quotas = dict.fromkeys(left, 0)
        for order, kept in ((sorted(left, key=left.__getitem__), rows - rows // 2), (list(left), 0)):
            for sequence in order:
                given = min(left[sequence] - quotas[sequence], rows - kept)
                quotas[sequence] += given
                rows -= given
        return quotas

    def _admit(self, line: _Line) -> bool:
        """A sequence starts only when all its tokens fit, so that no prefill is begun in vain."""
        if not line.waiting or line.waiting[0].in_flight or self.restorer.holds_up(line.waiting[0]):
            return False
        sequence = line.waiting[0]
        while (found := self._open(sequence)) is None:
            if self.running < self._max_batch and self.reclaim():
                continue
            if line is self._background or not self._background.running:
                return False
            self._preempt()
        if self.restorer.takes(sequence, found):
            return False
        sequence.computed = found
        if sequence.cached is None:
            prompt = len(sequence.request.prompt)
            sequence.cached = min(found, prompt)
            self.cache_hits += sequence.cached
            self.cache_misses += prompt - sequence.cached
        line.running.append(line.waiting.popleft())
        return True

    def _open(self, sequence: Sequence) -> int | None:
        if self.running == self._max_batch:
            return None
        return self.cache.open(sequence.table, reusable=sequence.logits_from)

    def _make_room(self, sequence: Sequence) -> bool:
        while not self.cache.grow(sequence.table):
            if not (self.reclaim() or self.restorer.abandon()) and self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        victim = (self._background.running or self._urgent.running).pop()
        victim.computed = self.cache.truncate(victim.table, 0)
        self._line_of(victim).waiting.appendleft(victim)
        self.preemptions += 1
        return victim

    def _line_of(self, sequence: Sequence) -> _Line:
        return self._background if sequence.request.background else self._urgent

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


def _awaits_prefix(sequence: Sequence, running: list[Sequence]) -> bool:
    """Whether another is yet to compute a page of this one's, which it would then find in the cache."""
    for other in running:
        page = other.computed // PAGE_SIZE
        is_full = page < min(len(other.tokens), len(sequence.tokens)) // PAGE_SIZE
        if is_full and other.table.page_hash(page) == sequence.table.page_hash(page):
            return True
    return False
