"""Decides which pages come back to the device, and plans the steps that fetch them. No tensors."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from gpupool.runtime.pages import PagedKVCache, PageTable
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.step import PAGE_SIZE, Step
from gpupool.runtime.tiers.costs import Costs
from gpupool.runtime.tiers.moves import MOST_WANTED, Move, Moves, Receipt, Tier


class Tiers(Protocol):
    """This machine's own. The other members of a ring may have less."""

    @property
    def keeps_pages(self) -> bool: ...

    def tier_of(self, page_hash: bytes) -> Tier | None: ...

    def get_stats(self) -> dict[str, int]: ...


@dataclass(eq=False)
class _Fetch:
    sequence: Sequence
    table: PageTable  # of its prefix. A page is sealed only once every member has said that it is back
    planned: int  # pages
    expected: dict[int, Tier]  # by a page's place in the table
    came_from: dict[int, Tier] = field(default_factory=dict)


@dataclass(frozen=True)
class RestorePlan:
    step: Step
    fetch: _Fetch
    pages: range  # places in the table
    planned_at: float


class Restorer:
    """Fetches one waiting sequence's prefix at a time into the device's prefix cache, a piece in each step.

    The scheduler then admits it as it would any other, and prefills whatever did not come.
    """

    def __init__(
        self,
        cache: PagedKVCache,
        tiers: Tiers | None = None,
        step_pages: int = MOST_WANTED,
        depth: int = 1,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.hits: Counter[Tier] = Counter()  # prompt tokens
        self.costs = Costs(step_pages * depth)
        self.streams_running: Callable[[], bool] = lambda: False
        self._cache = cache
        self.tiers = tiers
        self._step_pages = step_pages
        self._clock = clock
        self._fetch: _Fetch | None = None
        self._tried: dict[Sequence, _Fetch] = {}  # until each is admitted
        self._lap_began = clock()

    def holds_up(self, sequence: Sequence) -> bool:
        """Whether a sequence must wait for the fetch in hand, whose pages it may share."""
        if self._fetch and self._fetch.sequence.request.background > sequence.request.background:
            del self._tried[self._fetch.sequence]
            self.abandon()
        return self._fetch is not None

    def takes(self, sequence: Sequence, found: int) -> bool:
        """Given a sequence that was just opened: True if it has been closed again, to wait for more pages."""
        if fetch := self._tried.pop(sequence, None):
            self._count(fetch, found)
            return False
        first = found // PAGE_SIZE
        tiers = self._locate(sequence.table, range(first, sequence.logits_from // PAGE_SIZE))
        if not (count := self.costs.worth_restoring(tiers, self._clock())):
            return False
        table = sequence.table.prefix(first + count)
        self._cache.truncate(sequence.table, 0)
        self._cache.open(table, found)
        self._fetch = self._tried[sequence] = _Fetch(sequence, table, first, dict(enumerate(tiers, first)))
        return True

    def forget(self, sequence: Sequence) -> None:
        if (fetch := self._tried.pop(sequence, None)) and fetch is self._fetch:
            self.abandon()

    def abandon(self) -> bool:
        """End the fetch in hand, if there is one. What has come stays in the prefix cache."""
        fetch, self._fetch = self._fetch, None
        if fetch:
            self._cache.truncate(fetch.table, 0)
        return fetch is not None

    def plan(self) -> RestorePlan | None:
        if (fetch := self._fetch) is None or fetch.planned == len(fetch.table.pages):
            return None
        table = fetch.table
        pages = range(fetch.planned, min(fetch.planned + self._step_pages, len(table.pages)))
        fetch.planned = pages.stop
        wanted = [Move(table.pages[index], table.page_hash(index)) for index in pages]
        hashes = {each.hash for each in wanted}
        lingering = [page for page, page_hash in self._cache.unsaved.items() if page_hash in hashes]
        evicted = self._evict([*lingering, *(each.page for each in wanted)])
        step = Step([], [], moves=Moves(evicted, wanted, patient=not self.streams_running()))
        return RestorePlan(step, fetch, pages, self._clock())

    def commit(self, plan: RestorePlan, receipt: Receipt) -> None:
        fetch, now = plan.fetch, self._clock()
        self._lap_began = now
        if fetch is not self._fetch:
            return
        self.costs.restored(fetch.expected[plan.pages[-1]], receipt, now - plan.planned_at, now)
        fetch.came_from.update(zip(plan.pages, receipt.tiers, strict=False))
        back = plan.pages.start + min(len(receipt.tiers), len(plan.pages))
        self._cache.seal(fetch.table, back * PAGE_SIZE)
        if back < plan.pages.stop or back == len(fetch.table.pages):
            self.abandon()

    def launching(self, step: Step, alone: bool) -> Step:
        """The step, with the saving of what it overwrites. `alone` says that no other is in flight."""
        if alone:
            self._lap_began = self._clock()
        if not self._cache.unsaved:
            return step
        evicted = self._evict([page for span in step.spans for page in span.pages[span.start // PAGE_SIZE :]])
        return replace(step, moves=Moves(evicted)) if evicted else step

    def collected(self, step: Step) -> None:
        began, self._lap_began = self._lap_began, self._clock()
        if any(span.outputs < span.length for span in step.spans):
            self.costs.prefilled(sum(span.length for span in step.spans), self._lap_began - began)

    def _locate(self, table: PageTable, pages: range) -> list[Tier]:
        tiers: list[Tier] = []
        if self.tiers and self.tiers.keeps_pages:
            unsaved = set(self._cache.unsaved.values())
            for page_hash in map(table.page_hash, pages):
                if not (tier := Tier.RAM if page_hash in unsaved else self.tiers.tier_of(page_hash)):
                    break
                tiers.append(tier)
        return tiers

    def _evict(self, pages: list[int]) -> list[Move]:
        unsaved = self._cache.unsaved
        evicted = [Move(page, unsaved.pop(page)) for page in pages if page in unsaved]
        return evicted if self.tiers and self.tiers.keeps_pages else []

    def _count(self, fetch: _Fetch, found: int) -> None:
        if fetch.sequence.cached is None:  # as the scheduler counts: once, and only the prompt
            cached = min(found, len(fetch.sequence.request.prompt))
            for index, tier in fetch.came_from.items():
                self.hits[tier] += min(max(cached - index * PAGE_SIZE, 0), PAGE_SIZE)
