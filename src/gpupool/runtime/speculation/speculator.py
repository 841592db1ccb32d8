"""Adds drafts to decoding steps, and checks them against the draws."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import torch

from gpupool.runtime.device import memory_errors
from gpupool.runtime.options import DraftTokens
from gpupool.runtime.request import Progress
from gpupool.runtime.sampler import sample, take_rows
from gpupool.runtime.scheduler import Plan, Scheduler
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.speculation.budget import Budget
from gpupool.runtime.speculation.draft_model import DraftModel, Shadow
from gpupool.runtime.speculation.drafter import Drafter
from gpupool.runtime.speculation.lookup import Lookup
from gpupool.runtime.speculation.prices import Price, Prices
from gpupool.runtime.step import GRAPH_ROWS, SHORT_SPAN

log = logging.getLogger(__name__)

LONGEST_DRAFT = 32  # tokens, under `auto`
_FREE = Price(1.0, 0.0)  # where the owner fixed the length
_BEST_CHANCE = 0.95
_SLOW_STEP = 0.1  # seconds, beside which a card's kernels are quick to launch without a graph
_IDLE_SHARE = 0.85  # of the shortest recent wait for a ring, which a draft model may use
_PACE_MEMORY = 0.9


@dataclass(eq=False)
class _Draft:
    sequence: Sequence
    source: Lookup | Shadow
    longest: int
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all are right

    def lengthen(self, budget: Budget) -> bool:
        ahead = len(self.tokens)
        if isinstance(self.source, Shadow) and self.source.ready <= ahead:
            return False
        token, chance = self.source.guess(ahead)
        # The row before a stop token already gives it, and none is needed after it.
        if token in self.sequence.request.stop_tokens or not budget.take(self.chance * chance):
            return False
        self.tokens.append(token)
        self.chance *= chance
        return len(self.tokens) < self.longest


@dataclass(eq=False)
class _Flight:
    plan: Plan
    prefill: bool
    planned_at: float
    sent_at: float = 0.0  # later than planned, by the time of drafting
    idle_from: float | None = None
    price: Price | None = None
    modelled: list[Sequence] = field(default_factory=list)  # those whose drafts are the draft model's


class Speculator:
    """Timing decides only how many rows a step has. Every token is drawn as it would be without drafts."""

    def __init__(
        self,
        scheduler: Scheduler,
        length: DraftTokens = 0,
        model: DraftModel | None = None,
        *,
        chunk: int = 64,
        graphs: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`chunk` is as for `Drafter`. With `graphs`, steps are on a card that replays short ones."""
        self.drafted = self.accepted = 0  # tokens
        self.drafter = Drafter(model, chunk, clock, thrifty=length == "auto") if model else None
        self._scheduler = scheduler
        self._length = length
        self._graphs = graphs
        self._clock = clock
        self._prices = Prices()
        self._lookups: dict[Sequence, Lookup] = {}
        self._flights: deque[_Flight] = deque()
        self._waits: deque[float] = deque(maxlen=5)  # seconds
        self._tokens = self._steps = 1.0  # lately: the tokens of a sequence, and their time in plain steps

    def extend(self, plan: Plan) -> None:
        """Call it just before the step is submitted. One that prefills is long enough as it is."""
        if not self._length:
            return
        flight = _Flight(plan, any(span.length > 1 for span in plan.step.spans), self._clock())
        if not flight.prefill and (budget := self._budget(plan)):
            flight.price, drafts = budget.price, []
            with suppress(torch.OutOfMemoryError), memory_errors():  # they would only have been guesses
                drafts = self._draft(plan, budget)
            self._scheduler.add_drafts(plan, {draft.sequence: draft.tokens for draft in drafts})
            flight.modelled = [draft.sequence for draft in drafts if isinstance(draft.source, Shadow)]
        flight.sent_at = self._clock()
        self._flights.append(flight)

    def use_wait(self, plan: Plan) -> bool:
        """Give the draft model a little of the time that this step is away. False: it has no use for it."""
        if self.drafter is None or not self._length:
            return False
        flight, now = self._flight(plan), self._clock()
        if flight.idle_from is None:
            flight.idle_from = now
        seconds = flight.idle_from + _IDLE_SHARE * min(self._waits, default=0) - now
        if seconds <= 0 or not (budget := self._budget(plan)):
            return False
        shadows = [self.drafter.shadow(sequence) for sequence in self._draftable(plan)]
        with suppress(torch.OutOfMemoryError), memory_errors():
            return self.drafter.use_wait(shadows, budget, seconds)
        return False

    def verify(
        self, plan: Plan, logits: torch.Tensor, rows: list[int], sequences: list[Sequence]
    ) -> list[Progress]:
        """Draw from these rows, and on from the next for as long as a draw equals its sequence's draft.

        A token at a time, so that penalties and grammars see only tokens that were taken.
        """
        back_at, progress = self._clock(), []
        lengths = {sequence: len(sequence.tokens) for sequence in sequences if sequence in plan.drafts}
        for ahead in count():
            drawn = sample(take_rows(logits, rows), sequences)
            progress += drawn
            right = [
                index
                for index, (sequence, item) in enumerate(zip(sequences, drawn, strict=True))
                if item.tokens and list(item.tokens) == plan.drafts.get(sequence, [])[ahead : ahead + 1]
            ]
            if not right:
                break
            rows, sequences = [rows[index] + 1 for index in right], [sequences[index] for index in right]
        for sequence in lengths:
            self._scheduler.settle(sequence)
        if self._length:
            taken = {each: max(len(each.tokens) - length - 1, 0) for each, length in lengths.items()}
            self._learn(self._flight(plan), taken, back_at)
        return progress

    def forget(self, sequence: Sequence) -> None:
        if self._lookups.pop(sequence, None):
            log.debug("Drafted tokens so far: %d, of which accepted: %d", self.drafted, self.accepted)
        if self.drafter:
            self.drafter.forget(sequence)

    def _flight(self, plan: Plan) -> _Flight:
        while self._flights[0].plan is not plan:  # those before it failed, or drew nothing
            self._flights.popleft()
        return self._flights[0]

    def _budget(self, plan: Plan) -> Budget | None:
        """None where no draft could pay, which then costs no look at any sequence."""
        scheduler, rows = self._scheduler, self._scheduler.draft_room(plan)
        if (price := self._prices.of(len(plan.sequences)) if self._length == "auto" else _FREE) is None:
            return None
        if self._keeps_to_graphs(price):
            rows = min(rows, GRAPH_ROWS - len(plan.step.tokens))
        speedup = max(self._tokens / self._steps, 1)
        budget = Budget(price, max(scheduler.running, 1), rows, speedup)
        return budget if budget.gain(_BEST_CHANCE) > 0 else None

    def _keeps_to_graphs(self, price: Price) -> bool:
        return self._graphs and price.step < _SLOW_STEP

    def _draftable(self, plan: Plan) -> list[Sequence]:
        """A batch line's draft would hold up the requests beside it. One with no pages has left its seat."""
        background = plan.sequences[0].request.background
        return [
            each
            for each in plan.sequences
            if each.request.speculate
            and each.in_flight
            and each.table.pages
            and each.room > 1
            and each.request.background == background
        ]

    def _draft(self, plan: Plan, budget: Budget) -> list[_Draft]:
        if budget.rows <= 0:
            return []
        if self._length != "auto":
            longest = self._length
        else:
            longest = SHORT_SPAN - 1 if self._keeps_to_graphs(budget.price) else LONGEST_DRAFT
        drafts = [
            _Draft(each, self._lookup(each), min(longest, each.room - 1)) for each in self._draftable(plan)
        ]
        if drafter := self.drafter:
            self._prefer_model(drafter, drafts, budget)
        growing = drafts
        while growing := [draft for draft in growing if draft.lengthen(budget)]:
            if drafter and budget.rows:
                wanting = {
                    draft.source: draft.chance
                    for draft in growing
                    if isinstance(draft.source, Shadow) and draft.source.ready == len(draft.tokens)
                }
                drafter.guess(wanting, budget)
        return drafts

    def _lookup(self, sequence: Sequence) -> Lookup:
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup(sequence.tokens)
        lookup.follow(sequence.tokens)
        return lookup

    @staticmethod
    def _prefer_model(drafter: Drafter, drafts: list[_Draft], budget: Budget) -> None:
        """Where it has a guess, unless an n-gram, which costs nothing, is as likely to be right."""
        shadows = {
            draft: shadow
            for draft in drafts
            if (shadow := drafter.shadow(draft.sequence)).outlook > draft.source.guess(0)[1]
        }
        drafter.catch_up(list(shadows.values()), budget)
        drafter.guess({shadow: 1.0 for shadow in shadows.values() if not shadow.ready}, budget)
        for draft, shadow in shadows.items():
            if shadow.ready:
                draft.source = shadow

    def _learn(self, flight: _Flight, taken: dict[Sequence, int], back_at: float) -> None:
        plan, price, now = flight.plan, flight.price, self._clock()
        self.drafted += sum(len(plan.drafts[sequence]) for sequence in taken)
        self.accepted += sum(taken.values())
        seconds = now - flight.sent_at
        self._prices.record(len(plan.sequences), len(plan.step.tokens), seconds, prefill=flight.prefill)
        if flight.idle_from is not None:
            self._waits.append(back_at - flight.idle_from)
        if not any(sequence.request.speculate for sequence in plan.sequences):
            return
        saved = 0.0
        if price:
            extra = flight.sent_at - flight.planned_at + sum(map(len, plan.drafts.values())) * price.row
            self._tokens = _PACE_MEMORY * self._tokens + 1 + sum(taken.values()) / len(plan.sequences)
            self._steps = _PACE_MEMORY * self._steps + 1 + extra / price.step
            token = price.step / max(self._scheduler.running, 1)
            for each in taken.keys() & flight.modelled:
                saved += taken[each] * token - len(plan.drafts[each]) * price.row
        if self.drafter:
            self.drafter.earn(seconds, saved)
