"""Which worker gets a task."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.protocol.frames import Lending
from gpupool.server.dispatch.choice import choose, has_room, predicted_finish
from gpupool.server.dispatch.demand import Demand, Needs
from gpupool.server.dispatch.machine import Machine
from gpupool.server.dispatch.prospect import prospect
from gpupool.server.dispatch.regions import nearest_first, round_trip
from gpupool.server.dispatch.speed import Speed
from tests.server.dispatch.puppets import presence

SPEED = Speed(0.02, 0.001)
REGIONS = st.sampled_from(["europe-west", "oceania", "garage"])


def offer(speed=SPEED, live=0, batch=0, failures=0.0, **traits):
    machine = Machine(presence(**traits))
    (made,) = machine.offers.values()
    made.speed, machine.failures = speed, failures
    made.count("live", live, live)
    made.count("batch", batch, batch)
    return made


def mostly(usual, *others):
    return st.sampled_from([usual] * 4 + list(others))


OFFERS = st.builds(
    offer,
    speed=st.builds(Speed, st.floats(0.001, 1), st.floats(0.0001, 0.1)),
    live=st.integers(0, 9),
    batch=st.integers(0, 12),
    failures=st.floats(0, 3),
    model=mostly("M", "other"),
    region=REGIONS,
    guest=mostly(False, True),
    online=mostly(True, False),
    state=mostly("ready", "idle", "loading", "failed"),
    fingerprint=mostly("build", "other"),
    context=mostly(100, 10),
    lending=st.builds(
        Lending,
        mostly("online", "paused", "draining"),
        ends_in=mostly(None, 5.0),
        seats=mostly(None, 1, 10),
    ),
)
NEEDS = st.builds(
    Needs,
    st.just("m"),
    allowed=mostly(None, frozenset({"m"}), frozenset({"other"})),
    region=REGIONS,
    cross_region=mostly(True, False),
    guests=st.booleans(),
    lane=st.sampled_from(["live", "job", "batch"]),
    fingerprint=mostly(None, "build"),
    window=mostly(0, 50),
    type=mostly("llm", "vision", "embedding"),
    worker=mostly(None, "w", "another"),
)
DEMANDS = st.builds(Demand, NEEDS, prompt_tokens=st.integers(0, 5000), answer_tokens=st.integers(1, 1000))


def allowed(needs, each):
    """The rules, said a second way."""
    worker, info, machine = each.worker, each.model.info, each.machine
    seats = worker.status.lending.seats
    held = machine.tasks["live"] if needs.lane == "live" else machine.tasks.total()
    return all(
        (
            info.model == "M" and each.model.state == "ready",
            worker.online and worker.status.lending.state == "online",
            needs.allowed != {"other"} and (needs.guests or not worker.guest),
            needs.cross_region or worker.status.region == needs.region,
            needs.fingerprint in (None, info.fingerprint) and info.context >= needs.window,
            seats is None or held < seats,
            needs.type == "llm" and needs.worker != "another",
            each.urgent < 8 and (needs.lane != "batch" or each.urgent + each.batched < 10),
        )
    )


@given(DEMANDS, st.lists(OFFERS, max_size=12))
def test_the_choice_is_the_earliest_finish_among_those_that_the_rules_allow(demand, offers):
    chosen = choose(demand, offers, {})
    rivals = [each for each in offers if allowed(demand.needs, each)]
    assert (chosen in rivals) if rivals else (chosen is None)
    for rival in rivals:
        assert predicted_finish(demand, chosen, 0, SPEED) <= predicted_finish(demand, rival, 0, SPEED)


@given(NEEDS, st.lists(OFFERS, min_size=1, max_size=6))
def test_a_task_that_could_start_is_never_told_that_there_is_no_hope(needs, offers):
    expected = prospect(needs, offers, 120)
    if any(allowed(needs, each) for each in offers):
        assert expected.hopeful
    if expected.load:
        assert (expected.load.model.state, expected.load.machine.lending) == ("idle", True)
        assert needs.guests or not expected.load.worker.guest


@given(st.integers(0, 7), st.integers(0, 500), st.none() | st.integers(8, 600))
def test_batch_lines_never_keep_a_live_request_out(live, batch, seats):
    assert has_room(offer(live=live, batch=batch, lending=Lending(seats=seats)), "live")


@pytest.mark.parametrize(
    "handicap",
    [
        {"region": "oceania"},
        {"live": 1},
        {"batch": 1},
        {"speed": Speed(0.03, 0.001)},
        {"speed": Speed(0.02, 0.002)},
        {"failures": 0.1},
        {"lending": Lending(ends_in=0.01)},
        {"context": 50},
    ],
    ids=str,
)
@given(st.integers(1, 5000), st.integers(1, 1000))
def test_each_handicap_counts_against_a_worker(handicap, prompt, answer):
    needs = Needs("m", region="europe-west")
    demand = Demand(needs, prompt_tokens=prompt, answer_tokens=answer, full_window=100)
    worse, better = offer(**{"region": "europe-west"} | handicap), offer(region="europe-west")
    assert predicted_finish(demand, worse, 0, SPEED) > predicted_finish(demand, better, 0, SPEED)


def test_hours_that_outlast_the_task_cost_nothing():
    ending, slower = offer(lending=Lending(ends_in=10)), offer(Speed(0.025, 0.001))
    short = Demand(Needs("m"), answer_tokens=100)
    assert choose(short, [ending, slower], {}) is ending
    assert choose(dataclasses.replace(short, answer_tokens=1000), [ending, slower], {}) is slower


def test_a_cached_prefix_outweighs_a_queue_only_when_it_saves_more():
    warm, idle = offer(live=3), offer()
    demand = Demand(Needs("m"), prompt_tokens=4000, answer_tokens=100)
    assert choose(demand, [warm, idle], {warm: 3900}) is warm
    assert choose(demand, [warm, idle], {warm: 100}) is idle


def test_a_much_faster_worker_is_worth_the_distance():
    near, far = offer(Speed(0.1, 0.01), region="oceania"), offer(region="europe-west")
    assert choose(Demand(Needs("m", region="oceania")), [near, far], {}) is far


def test_an_unmeasured_worker_gets_its_trial_but_not_a_cached_prompt():
    known, new = offer(), offer(Speed())
    demand = Demand(Needs("m"), prompt_tokens=200)
    assert choose(demand, [known, new], {}) is new
    assert choose(demand, [known, new], {known: 150}) is known


def test_one_stalled_task_does_not_ruin_a_measured_speed():
    assert SPEED.blend(Speed(60, 0)) == (pytest.approx(0.032), 0.001)
    assert Speed().blend(SPEED) == SPEED


def test_regions_are_ordered_by_distance_and_a_site_is_near_only_itself():
    assert nearest_first("europe-west")[:3] == ["europe-west", "europe-east", "america-north"]
    assert round_trip("garage", "garage") == round_trip(None, "oceania") == 0
    assert round_trip("garage", "attic") > round_trip("europe-west", "europe-east") > 0
