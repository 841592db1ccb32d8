"""What the planner decides, case by case. A unit of memory is one layer with its pages."""

from dataclasses import replace

import pytest
from msgspec.structs import replace as changed

from gpupool.modelspec.footprint import Footprint
from gpupool.modelspec.outline import Outline
from gpupool.planning import Host, Link, Option, Pace, Stage, find_gaps, forecast, place, what_would_fit
from gpupool.protocol.rings import BlockRange

MB = 2**20
LAYER = 100 * MB
MODEL = Footprint((84 * MB,) * 12, 2 * LAYER, 4096, 1024, hidden=1000, output_bytes=168 * MB, layer_flops=1e8)


def host(name, layers, speed=1, **more):
    more.setdefault("uplink", Link(0.002, 1e8))
    return Host(name, name, int(layers * LAYER), pace=Pace(speed * 20e9, speed * 1e11), **more)


def pinned(name, start, end):
    return host(name, 0, pinned=BlockRange(start, end))


def stages(text):
    words = [word.replace("=", ":").split(":") for word in text.split()]
    return [Stage(name, BlockRange(int(start), int(end))) for name, start, end in words]


def spelt(placed):
    return " ".join(f"{stage.host}={stage.layers.start}:{stage.layers.end}" for stage in placed)


def test_whole_on_the_quickest_that_holds_it_however_quick_a_split_would_be():
    plan = place(MODEL, [host("slow", 14), host("quick", 14, 2), host("a", 13.9, 50), host("b", 8, 50)])
    assert (spelt(plan.stages), plan.stand_ins) == ("quick=0:12", ())
    assert "slower or further away" in plan.passed_over["slow"]
    assert plan.passed_over["b"] == "it has 800 MB free, and the whole model needs 1.4 GB"


def test_as_few_as_will_do_with_even_times_and_the_head_given_fewer():
    plan = place(
        MODEL, [host("a", 12), host("b", 12), host("c", 4), host("d", 0.5), host("e", 12, refusal="off")]
    )
    assert spelt(plan.stages) == "a=0:5 b=5:12"
    assert plan.passed_over == {
        "c": "it has 400 MB free, and using it would take one more stage",
        "d": "it has 50 MB free, and one layer needs 100 MB",
        "e": "off",
    }


def test_three_near_are_better_than_two_far_apart():
    far = [host(name, 8, uplink=Link(0.3, 1e7), region=name) for name in "xy"]
    assert {stage.host for stage in place(MODEL, [*far, *(host(name, 5) for name in "abc")]).stages} == {
        *"abc"
    }


def test_a_relay_counts_both_legs_and_a_measurement_outranks_a_guess():
    hosts = [host(name, 8, uplink=Link(seconds, 1e9)) for name, seconds in (("a", 0.1), ("b", 0.3))]
    ring = stages("a=0:5 b=5:12")
    direct = forecast(MODEL, ring, hosts, {("a", "b"): Link(0.01, 1e9)})
    one_way = forecast(MODEL, ring, hosts, {("a", "b"): Link(0.01, 1e9), ("b", "a"): None})
    relayed = forecast(MODEL, ring, [changed(each, reachable=False) for each in hosts])
    assert [each.relayed for each in (direct, one_way, relayed)] == [
        (False, False),
        (False, True),
        (True, True),
    ]
    assert 1 / relayed.tokens_per_second - 1 / direct.tokens_per_second == pytest.approx(0.39, abs=0.005)


@pytest.mark.parametrize("on_card", [False, True])
def test_a_long_prompt_flows_through_all_stages_at_once_unless_the_link_holds_it_back(on_card):
    hosts, ring = [host(name, 14, on_card=on_card) for name in "ab"], stages("a=0:6 b=6:12")
    alone = forecast(MODEL, stages("a=0:12"), hosts).prompt_seconds
    assert 0.5 * alone < forecast(MODEL, ring, hosts).prompt_seconds < 0.6 * alone
    thin = forecast(MODEL, ring, hosts, {("a", "b"): Link(0.01, 1e5)})
    assert 1 < thin.prompt_seconds / (2000 * 1000 * 4 / 1e5) < 1.1


def test_guests_come_last_and_never_stand_in_for_a_ring_without():
    guest = host("guest", 14, 10, guest=True)
    plan = place(MODEL, [guest, host("a", 8), host("b", 8)])
    assert (len(plan.stages), plan.stand_ins) == (2, ())
    assert "guest" in plan.passed_over["guest"]
    assert spelt(place(MODEL, [guest, host("a", 8)]).stages) == "guest=0:12"


def test_spilling_is_the_last_resort():
    card = host("card", 9, 10, on_card=True, spill=10 * LAYER)
    assert len(place(MODEL, [card, host("a", 8)], held=stages("card=0:12")).stages) == 2
    spilled, roomy = place(MODEL, [card]), place(MODEL, [changed(card, free=14 * LAYER)])
    assert spelt(spilled.stages) == "card=0:12"
    assert spilled.forecast.tokens_per_second < roomy.forecast.tokens_per_second / 2


def test_pins_make_a_ring_and_a_gap_is_filled_or_named():
    ends = [pinned("a", 0, 4), pinned("c", 8, 12)]
    plan = place(
        MODEL, [*ends, pinned("long", 4, 13), pinned("b", 4, 8), pinned("b2", 4, 8), host("whole", 14)]
    )
    assert (spelt(plan.stages), spelt(plan.stand_ins)) == ("a=0:4 b=4:8 c=8:12", "whole=0:4 b2=4:8")
    assert plan.passed_over == {"long": "it is pinned to layers 4:13, and the model has 12"}
    assert spelt(place(MODEL, [*ends, host("x", 4)]).stages) == "a=0:4 x=4:8 c=8:12"
    plan = place(MODEL, [*ends, host("x", 3)])
    assert (plan.stages, plan.gaps, plan.missing_bytes) == ((), (BlockRange(4, 8),), LAYER)
    assert "layers 4:8" in plan.problem
    assert find_gaps([BlockRange(2, 9), BlockRange(3, 5), BlockRange(20, 30)], 12) == (
        BlockRange(0, 2),
        BlockRange(9, 12),
    )


def test_guests_pins_do_not_keep_a_model_off_the_members_that_could_hold_it():
    pins = [host(name, 0, pinned=BlockRange(at, at + 6), guest=True) for name, at in (("g", 0), ("h", 6))]
    assert spelt(place(MODEL, [*pins, host("a", 12), host("b", 12)]).stages) == "a=0:5 b=5:12"
    assert spelt(place(MODEL, [*pins, host("a", 12)]).stages) == "g=0:6 h=6:12"


def test_what_runs_stays_unless_the_gain_is_clear():
    ring, hosts = stages("a=0:6 b=6:12"), [host("a", 8), host("b", 8)]
    assert spelt(place(MODEL, [*hosts, host("c", 8, 1.5)], held=ring).stages) == spelt(ring)
    for better in (host("c", 12, 10), host("c", 14, 0.5)):
        assert "c" in spelt(place(MODEL, [*hosts, better], held=ring).stages)
        assert spelt(place(MODEL, [*hosts, better], held=ring, improve=False).stages) == spelt(ring)


@pytest.mark.parametrize(
    ("spare", "held", "repaired"),
    [
        ({"x": 6, "y": 6}, "y=0:4", "y=0:4 b=4:8 c=8:12"),
        ({"x": 6}, "x=8:12", "x=0:4 b=4:8 c=8:12"),
        ({"x": 4, "y": 2}, "", "x=0:2 y=2:4 b=4:8 c=8:12"),
        ({"x": 5}, "", "x=0:3 b=3:8 c=8:12"),
        ({"x": 4, "b": 4, "c": 6}, "", "c=0:4 b=4:8 x=8:12"),
        ({"b": 7, "c": 7}, "", "b=0:5 c=5:12"),
        ({}, "", ""),
    ],
)
def test_a_lost_head_is_replaced_with_the_least_reloading(spare, held, repaired):
    hosts = [host(name, layers) for name, layers in ({"b": 5, "c": 5} | spare).items()]
    plan = place(MODEL, hosts, held=stages(f"a=0:4 b=4:8 c=8:12 {held}"), improve=False)
    assert spelt(plan.stages) == repaired


def test_a_stand_in_is_kept_and_is_never_on_its_stages_machine():
    ring, hosts = stages("a=0:6 b=6:12"), [host("a", 8, worker="one"), host("b", 8)]
    assert spelt(place(MODEL, [*hosts, host("a2", 8, worker="one")], held=ring).stand_ins) == "a2=6:12"
    hosts += [host("old", 8), host("new", 6, 1.2)]
    assert spelt(place(MODEL, hosts, held=[*ring, *stages("old=6:12")]).stand_ins) == "old=6:12"


def test_what_is_missing_and_what_would_fit():
    hosts = [host("a", 6.5), host("b", 6)]
    plan = place(MODEL, hosts)
    assert (plan.missing_bytes, plan.problem) == (2 * LAYER, "the pool lacks 200 MB of memory")
    int8, int4 = (replace(MODEL, layer_bytes=(size * MB,) * 12) for size in (45, 26))
    outline = Outline("llm", "llama", "bfloat16", MODEL, {"int8": int8, "int4": int4})
    assert what_would_fit(outline, hosts) == [Option("int8", 4096), Option("int4", 4096)]
    assert what_would_fit(outline, [host("a", 13)]) == [
        Option("int8", 4096),
        Option("int4", 4096),
        Option(None, 1024),
    ]
    assert what_would_fit(outline, hosts[:1], "int8") == [Option("int4", 2048)]


def test_a_family_that_cannot_be_split_is_refused_by_name():
    model = replace(MODEL, whole_only="the lfm2 family cannot be split")
    plan = place(model, [host("a", 13), host("b", 13), pinned("c", 0, 6)])
    assert plan.problem == "the roomiest worker lacks 100 MB, and the lfm2 family cannot be split"
    assert "lfm2" in plan.passed_over["c"]
    assert "no worker can take it" in place(model, []).problem
