"""A draft's length follows its acceptance, and what rows and trips cost. All time here is simulated."""

import random
from statistics import mean

import pytest

from gpupool.runtime.step import GRAPH_ROWS, SHORT_SPAN
from tests.runtime.speculation.timed import VOCABULARY, Machine, Race

CPU = Machine(0.04, 0.01)
FAR = Machine(0.04, 0.01, link=0.2)
CARD = Machine(0.01, 0.00005, graphs=True)
SMALL = Machine(0.012, 0.003)


def copying(name, position):
    return 100 + position % 40


def inventing(name, position):
    return random.Random(name * 10_000 + position).randrange(VOCABULARY)


def misleading(name, position):
    """Of so few tokens that there is always a long match, which says nothing."""
    return inventing(name, position) % 4


def right(share):
    return lambda name, at: (
        (inventing(name, at) + (inventing(name + 1, at) >= share * VOCABULARY)) % VOCABULARY
    )


def gain(machine, text, draft=None, **work):
    work = {"prompt": 50, "answer": 100} | work
    race = Race(machine, text, draft=draft)
    return Race(machine, text, 0).run(**work) / race.run(**work), race


def lengths(race):
    return [length - 1 for step in race.spans for length in step]


def test_drafts_are_longer_over_a_slow_link():
    (near, at_hand), (far, away) = gain(CPU, copying), gain(FAR, copying)
    assert 1 < near < far
    assert mean(lengths(at_hand)) < mean(lengths(away))


def test_a_batch_that_fills_the_processor_gets_next_to_none():
    ratio, race = gain(CPU, copying, batch=16, answer=40)
    assert ratio > 0.97
    assert mean(lengths(race)) < 0.5


@pytest.mark.parametrize("batch", [1, 20])
def test_on_a_card_every_step_stays_within_the_graphs(batch):
    ratio, race = gain(CARD, copying, batch=batch, answer=40)
    assert ratio > 1.5
    assert max(lengths(race)) < SHORT_SPAN
    assert max(map(sum, race.spans)) <= GRAPH_ROWS


@pytest.mark.parametrize("machine", [Machine(0.01, 0.01), Machine(0.02, 0.01), CPU, FAR], ids=str)
def test_matches_that_mislead_cost_little(machine):
    assert gain(machine, misleading, answer=200)[0] > 0.97


@pytest.mark.parametrize("machine", [CPU, FAR], ids=["near", "far"])
def test_a_good_draft_model_pays_and_frees_its_pages(machine):
    ratio, race = gain(machine, inventing, (SMALL, right(0.85)), rounds=2)
    assert ratio > (2 if machine.link else 1.2)
    assert race.model.cache.available == race.model.cache.pages


@pytest.mark.parametrize(
    ("share", "work"),
    [(0, {"rounds": 6}), (0.3, {"rounds": 6}), (1, {"prompt": 1000, "answer": 4, "rounds": 8})],
    ids=["wrong", "mostly wrong", "right, but the prompts are long and the answers short"],
)
def test_a_draft_model_that_cannot_pay_costs_little(share, work):
    assert gain(CPU, inventing, (SMALL, right(share)), **work)[0] > 0.95


def test_a_draft_model_is_tried_again_after_a_bad_spell():
    share = 0
    race = Race(CPU, inventing, draft=(SMALL, lambda name, at: right(share)(name, at)))
    bad = race.run(50, 100, rounds=3)
    share = 1
    race.run(50, 100, rounds=3)
    assert race.run(50, 100, rounds=3) < bad / 1.3


def test_a_long_prompt_is_read_by_the_draft_model_while_the_ring_works():
    race = Race(FAR, inventing, draft=(SMALL, right(1)))
    race.run(1500, 100)
    assert len(race.spans) < 60


def test_a_number_fixes_the_length_but_for_the_answers_end():
    race = Race(Machine(0.01, 0.01), copying, 3)
    race.run(50, 12)
    assert lengths(race) == [3, 3, 2]
    assert (race.speculator.drafted, race.speculator.accepted) == (8, 8)


@pytest.mark.parametrize(("length", "fields"), [(0, {}), (3, {"speculate": False})])
def test_the_owner_or_the_request_can_turn_it_off(length, fields):
    race = Race(FAR, copying, length)
    race.run(50, 12, **fields)
    assert lengths(race) == [0] * 11
