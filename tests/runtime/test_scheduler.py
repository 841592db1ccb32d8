"""The scheduler and the page allocator, against a model that only checks what its pages hold."""

from array import array
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool.runtime.pages import PagedKVCache, PageTable, pages_for
from gpupool.runtime.request import Request
from gpupool.runtime.scheduler import SCORED_ROWS, Scheduler
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.step import PAGE_SIZE


def follower(tokens):
    return sum(tokens) % 2


class Simulation:
    """A slot holds the salt and every token up to its own, so reading another sequence's page shows."""

    def __init__(self, pages=64, max_batch=8, step_rows=64, depth=1):
        self.scheduler = Scheduler(PagedKVCache(pages), max_batch, step_rows, depth)
        self.limits, self.depth = (max_batch, step_rows), depth
        self.slots, self.in_flight, self.live, self.finished = {}, deque(), [], []
        self.scored = Counter()
        self.guesses = []  # for each token of every draft, whether it is right

    def add(self, prompt, max_tokens=1, **fields):
        self.live.append(Sequence(Request(0, prompt, max_tokens, **fields)))
        self.scheduler.add(self.live[-1])
        return self.live[-1]

    def remove(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def launch(self):
        while len(self.in_flight) < self.depth and (plan := self.scheduler.plan()):
            self.draft(plan)
            assert len(plan.sequences) <= self.limits[0]
            assert len(plan.step.tokens) <= self.limits[1]
            assert len(plan.step.output_rows) < 2 * SCORED_ROWS + self.limits[0] + 1
            texts = [(s.request.cache_salt, *s.tokens, *plan.drafts.get(s, ())) for s in plan.sequences]
            self.in_flight.append((plan, texts))

    def draft(self, plan):
        drafts, room, before = {}, self.scheduler.draft_room(plan), self.scheduler.preemptions
        for sequence, span in zip(plan.sequences, plan.step.spans, strict=True):
            if sequence.in_flight and span.outputs == 1:
                draft = drafts[sequence] = []
                for right in self.guesses[: max(min(room, sequence.room - 1), 0)]:
                    draft.append(follower([*sequence.tokens, *draft]) ^ (not right))
                room -= len(draft)
        self.scheduler.add_drafts(plan, drafts)
        assert self.scheduler.preemptions == before

    def collect(self):
        plan, texts = self.in_flight.popleft()
        layout = plan.step.layout
        for text, (row, length, _, _) in zip(texts, layout.spans, strict=True):
            for index in range(row, row + length):
                assert plan.step.tokens[index] == text[layout.positions[index] + 1]
                self.slots[layout.slots[index]] = text[: layout.positions[index] + 2]
        for sequence, text, span in zip(plan.sequences, texts, plan.step.spans, strict=True):
            end = span.start + span.length
            for position in range(end):
                slot = span.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
                assert self.slots[slot] == text[: position + 2]
            assert len(span.pages) == pages_for(end)
            draft = plan.drafts.get(sequence, [])
            self.scored[sequence] += span.outputs - len(draft)
            if sequence in self.live and span.outputs and end - len(draft) == len(sequence.tokens):
                self.answer(sequence, draft)
        return plan

    def answer(self, sequence, draft):
        for guess in (*draft, None):
            progress = sequence.accept(follower(sequence.tokens), None)
            if progress.finish or progress.tokens != (guess,):
                break
            self.scored[sequence] += 1
        if draft:
            self.scheduler.settle(sequence)
        if progress.finish:
            self.remove(sequence)
            self.finished.append(sequence)

    def step(self):
        self.launch()
        plan = self.collect()  # raises if the scheduler is stuck with work left
        held = {page for sequence in self.live for page in sequence.table.pages}
        assert self.scheduler.cache.available == self.scheduler.cache.pages - len(held)
        return plan

    def drain(self):
        while self.live or self.in_flight:
            self.step()


# Prompts are long runs of few values, so that many share pages.
prompts = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 20)), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
actions = st.one_of(
    st.tuples(
        st.just("add"), prompts, st.integers(1, 36), st.sampled_from("ab"), st.booleans(), st.booleans()
    ),
    st.tuples(st.just("step"), st.integers(1, 20)),
    st.tuples(st.just("cancel"), st.integers(0, 99)),
    st.tuples(st.just("guess"), st.integers(0, 20), st.integers(0, 20)),
)


@settings(max_examples=150)
@given(
    st.integers(6, 14),
    st.integers(1, 6),
    st.integers(1, 70),
    st.integers(1, 3),
    st.lists(actions, min_size=8),
)
def test_every_sequence_reads_only_its_own_history_and_no_page_leaks(
    pages, max_batch, step_rows, depth, script
):
    run = Simulation(pages, max_batch, step_rows, depth)
    for action, *args in script:
        if action == "add":
            run.add(args[0], args[1], cache_salt=args[2], score_prompt=args[3], background=args[4])
        elif action == "step":
            for _ in range(args[0]):
                if run.live:
                    run.step()
        elif action == "guess":
            run.guesses = [True] * args[0] + [False] * args[1]
        elif run.live:
            run.remove(run.live[args[0] % len(run.live)])
    run.drain()
    assert run.scheduler.cache.available == pages
    for sequence in run.finished:
        request = sequence.request
        assert len(sequence.generated) == request.max_tokens
        assert run.scored[sequence] == request.max_tokens + request.score_prompt * (len(request.prompt) - 1)


def test_a_page_that_a_rejected_draft_filled_is_not_shared():
    run = Simulation()
    run.guesses = [False] * 20
    run.add([0] * 10, 30)
    [guessed] = run.step().drafts.values()
    run.guesses = []
    same_as_guessed = run.add([0] * 10 + guessed)
    run.drain()
    assert (len(guessed), same_as_guessed.cached) == (20, 0)


def test_a_page_that_an_accepted_draft_filled_is_shared():
    run = Simulation()
    run.guesses = [True] * 20
    first = run.add([0] * 10, 21)
    run.step()
    second = run.add(list(first.tokens))
    run.drain()
    assert (run.finished[0], second.cached) == (first, 16)


def test_a_draft_leaves_a_page_for_each_running_sequence():
    run = Simulation(pages=4)
    run.guesses = [True] * 20
    run.add([0] * 10, 22)
    run.add([1] * 16, 22)
    assert [len(draft) for draft in run.step().drafts.values()] == [6]


def test_a_long_prompt_is_prefilled_in_chunks_beside_a_running_stream():
    run = Simulation(step_rows=32)
    run.add([1] * 4, max_tokens=50)
    run.step()
    run.add([0] * 70)
    assert [[span.length for span in run.step().step.spans] for _ in range(4)] == [
        [1, 31],
        [1, 31],
        [1, 8],
        [1],
    ]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_short_prompt_is_answered_while_long_ones_are_prefilled(depth):
    run = Simulation(step_rows=32, depth=depth)
    long = [run.add([token] * 400) for token in (1, 2)]
    run.step()
    short = run.add([3] * 10, max_tokens=3)
    assert [len(run.step().step.tokens) for _ in range(3 * depth + 1)] == [32] * (3 * depth + 1)
    assert (run.finished, long[1].computed) == ([short], 0)
    run.drain()
    assert run.finished == [short, *long]


def test_short_prompts_leave_the_oldest_half_of_each_step():
    run = Simulation(step_rows=32)
    long = run.add([1] * 96)
    run.step()
    for token in range(2, 9):
        run.add([token] * 15)
    for _ in range(4):
        run.step()
    assert long in run.finished


def test_long_prompts_that_arrive_together_compute_their_common_pages_once():
    run = Simulation(step_rows=32)
    sequences = [run.add([1] * 160 + [token] * 8) for token in (2, 3, 4)]
    run.drain()
    assert [sequence.cached for sequence in sequences] == [0, 160, 160]


def test_prompts_that_arrive_together_compute_their_common_pages_once():
    run = Simulation(step_rows=256)
    sequences = [run.add([1] * 40 + [token] * 8) for token in (2, 3, 4)]
    assert len(run.step().step.tokens) == 48 + 16 + 16
    assert [sequence.cached for sequence in sequences] == [0, 32, 32]


def test_a_prompt_that_is_cached_whole_still_computes_its_last_page():
    run = Simulation()
    run.add([1] * 32)
    run.drain()
    again, other_key = run.add([1] * 32), run.add([1] * 32, cache_salt="other")
    run.drain()
    assert (again.cached, other_key.cached) == (16, 0)


def test_the_youngest_is_preempted_and_resumes_before_newer_work():
    run = Simulation(pages=4)
    old, young, newer = run.add([1] * 30, 20), run.add([2] * 30, 20), run.add([3] * 50)
    run.drain()
    assert run.scheduler.preemptions == 1
    assert run.finished == [old, young, newer]


@pytest.mark.parametrize("limit", [{"max_batch": 2}, {"pages": 4}], ids=str)
def test_an_urgent_prompt_takes_a_background_sequences_place_and_steps_alone(limit):
    run = Simulation(**limit)
    lines = [run.add([token] * 17, 12, background=True) for token in (1, 2)]
    assert [len(run.step().step.tokens) for _ in range(6)] == [8, 8, 8, 8, 4, 2]
    urgent = run.add([3] * 20, 3)
    assert run.step().sequences == [urgent]
    assert run.step().sequences == [urgent, lines[0]]
    run.drain()
    assert run.finished == [urgent, *lines]


def test_steps_in_flight_share_the_sequences():
    run = Simulation(depth=2)
    for token in range(6):
        run.add([token], 9)
    assert [len(run.step().sequences) for _ in range(4)] == [3, 3, 3, 3]


def test_eviction_takes_the_least_recently_used_prefix_from_its_end():
    cache = PagedKVCache(4)

    def use(token, length):
        table = PageTable(array("i", [token] * length), "")
        found = cache.open(table, length)
        assert len(table.pages) == pages_for(length)
        cache.seal(table, length)
        cache.truncate(table, 0)
        return found

    assert [use(1, 32), use(2, 32), use(1, 32), use(3, 16)] == [0, 0, 32, 0]
    assert [use(1, 32), use(2, 32)] == [32, 16]
