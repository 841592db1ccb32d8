"""The scheduler and the allocator over real tiers, with a model that only checks what its pages hold."""

from collections import deque
from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool.runtime.device import CPU
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.pages import PagedKVCache
from gpupool.runtime.request import Request
from gpupool.runtime.scheduler import Scheduler
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.step import PAGE_SIZE
from gpupool.runtime.tiers.costs import Costs
from gpupool.runtime.tiers.manager import DistributedKVCacheManager
from gpupool.runtime.tiers.moves import Receipt, Tier
from gpupool.runtime.tiers.restorer import RestorePlan, Restorer

RAM, DISK = Tier.RAM, Tier.DISK


class Member:
    def __init__(self, pages, ram_pages):
        pool = KVCachePool(range(1), pages, 1, 1, torch.int32, CPU)
        self.slots = pool[0].numpy()[:, 0, 0, :, 0]
        self.tiers = DistributedKVCacheManager([pool], ram_pages * 2 * PAGE_SIZE * 4)


class Ring:
    """A slot holds a hash of the salt and every token up to its own. A row takes a second, a trip `trip`."""

    def __init__(self, pages, ram_pages, step_rows=64, step_pages=2, depth=1, trip=0):
        self.members = [Member(pages, each) for each in ram_pages]
        self.cache, self.depth, self.trip, self.now = PagedKVCache(pages), depth, trip, 0
        self.restorer = Restorer(self.cache, self.members[0].tiers, step_pages, depth, lambda: self.now)
        self.scheduler = Scheduler(self.cache, 4, step_rows, depth, self.restorer)
        self.planners = deque((self.scheduler, self.restorer))
        self.in_flight, self.live, self.history = deque(), [], []

    def add(self, prompt, max_tokens=1, **fields):
        self.live.append(Sequence(Request(0, prompt, max_tokens, **fields)))
        self.scheduler.add(self.live[-1])
        return self.live[-1]

    def remove(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def step(self):
        for _ in range(4):
            if len(self.in_flight) == self.depth:
                break
            self.planners.rotate()
            if plan := self.planners[0].plan():
                step = self.restorer.launching(plan.step, alone=not self.in_flight)
                self.in_flight.append((plan, self.run(plan, step)))
        plan, receipt = self.in_flight.popleft()  # raises if all are stuck with work left
        self.history.append(plan.step)
        self.now += self.trip + len(plan.step.tokens)
        if isinstance(plan, RestorePlan):
            return self.restorer.commit(plan, receipt)
        self.restorer.collected(plan.step)
        for sequence, span in zip(plan.sequences, plan.step.spans, strict=True):
            answered = (
                sequence in self.live and span.outputs and span.start + span.length == len(sequence.tokens)
            )
            if answered and sequence.accept(0, None).finish:
                self.remove(sequence)

    def run(self, plan, step):
        receipts = [member.tiers.move(step.moves) for member in self.members if step.moves]
        if isinstance(plan, RestorePlan):
            return reduce(Receipt.then, receipts)._replace(seconds=0)
        for sequence, span in zip(plan.sequences, step.spans, strict=True):
            text, at = (sequence.request.cache_salt, *sequence.tokens), np.arange(span.start + span.length)
            expected = np.array([hash(text[: position + 2]) % 2**31 for position in at])
            pages, offsets = np.array(span.pages)[at // PAGE_SIZE], at % PAGE_SIZE
            for member in self.members:
                member.slots[pages[span.start :], offsets[span.start :]] = expected[span.start :]
                assert (member.slots[pages, offsets] == expected).all()

    def drain(self):
        while self.live or self.in_flight:
            self.step()

    def cached(self, *prompts, **fields):
        """One after another."""
        counts = []
        for prompt in prompts:
            sequence = self.add(prompt, **fields)
            self.drain()
            counts.append(sequence.cached)
        return counts


A, B, C = ([token] * 81 for token in range(3))  # five full pages, and one more

prompts = st.tuples(st.integers(0, 2), st.integers(20, 60), st.integers(0, 20)).map(
    lambda runs: [runs[0]] * runs[1] + [3] * runs[2]
)
actions = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 16), st.sampled_from("aab"), st.booleans()),
    st.tuples(st.just("step"), st.integers(1, 12)),
    st.tuples(st.sampled_from(["cancel", "restart", "step"]), st.integers(0, 9)),
)


@settings(max_examples=60)
@given(
    st.integers(6, 12),
    st.lists(st.sampled_from([20, 20, 5, 2, 0]), min_size=1, max_size=3),
    st.integers(16, 70),
    st.integers(1, 4),
    st.integers(1, 3),
    st.lists(actions, min_size=10),
)
def test_every_sequence_reads_only_its_own_history_and_no_page_leaks(
    pages, ram_pages, step_rows, step_pages, depth, script
):
    ring = Ring(pages, ram_pages, step_rows, step_pages, depth)
    ring.cached(A, B, C, cache_salt="a")
    for action, *args in script:
        if action == "add":
            ring.add(args[0], args[1], cache_salt=args[2], background=args[3])
        elif action == "step":
            for _ in range(args[0]):
                if ring.live:
                    ring.step()
        elif action == "cancel" and ring.live:
            ring.remove(ring.live[args[0] % len(ring.live)])
        elif action == "restart":
            ring.scheduler.restart()
        for member, cap in zip(ring.members, ram_pages, strict=True):
            assert member.tiers.get_stats()["ram_bytes"] <= cap * member.tiers.page_bytes
    ring.drain()
    assert ring.cache.available == pages
    assert ring.restorer.hits.total() <= ring.scheduler.cache_hits


def test_an_evicted_prefix_comes_back_for_its_own_key_alone():
    ring = Ring(6, [20])
    assert ring.cached(A, B, A, A) == [0, 0, 80, 80]
    assert ring.cached(B, cache_salt="other") == [0]
    assert ring.restorer.hits == {RAM: 80}


@pytest.mark.parametrize(("stage_pages", "cached"), [(20, 80), (3, 48), (0, 0)])
def test_what_a_stage_lacks_is_prefilled(stage_pages, cached):
    assert Ring(6, [20, stage_pages, 20], depth=3).cached(A, B, A) == [0, 0, cached]


def test_prompts_that_arrive_together_share_one_restore():
    ring = Ring(8, [20])
    ring.cached(A, B, C)
    together = [ring.add(A) for _ in range(3)]
    ring.drain()
    assert [sequence.cached for sequence in together] == [80] * 3
    assert ring.members[0].tiers.get_stats()["pages_from_ram"] == 5


def test_a_stream_steps_between_the_pieces_of_a_restore_which_then_never_waits_for_the_disk():
    ring = Ring(7, [20])
    ring.cached(A, B, C)
    ring.add([5], 12)
    ring.step()
    ring.history.clear()
    ring.add(A)
    ring.drain()
    assert [bool(step.spans) for step in ring.history[:7]] == [True, False] * 3 + [True]
    assert not any(step.moves.patient for step in ring.history if step.moves)


def test_a_page_that_was_handed_on_but_not_yet_overwritten_comes_back():
    ring = Ring(6, [20], step_rows=16)
    ring.cached(A)
    cancelled = ring.add(B)
    ring.step()
    ring.remove(cancelled)
    assert ring.cached(A) == [80]


def test_over_a_slow_link_only_a_long_prefix_is_worth_a_trip():
    ring = Ring(6, [99], step_pages=8)
    ring.cached(A, B, C)
    ring.trip = 40
    assert ring.cached(A, B, C) == [80] * 3
    assert ring.cached(A[:17], B) == [0, 80]


def test_a_tier_that_is_slower_than_a_prefill_is_passed_over_for_a_while():
    costs, chain = Costs(8), [RAM] * 2 + [DISK] * 6
    for now in range(3):
        assert costs.worth_restoring(chain, now) == 8
        costs.prefilled(160, 1.0)
        costs.restored(DISK, Receipt([DISK] * 4, 0.5), 0.5, now)
    assert costs.worth_restoring(chain, 10) == 2
    assert costs.worth_restoring([DISK, RAM], 10) == 2
    assert costs.worth_restoring(chain, 1000) == 8
