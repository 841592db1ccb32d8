"""How the reconciler forms rings, and mends them."""

import pytest
from msgspec.structs import replace

from gpupool.protocol.frames import Lending, Unload
from gpupool.protocol.rings import BlockRange, RingReport
from tests.server.models.simulated import World


@pytest.fixture
def world():
    """Three stages and a spare worker, with tasks running."""
    made = World(a=4, b=4, c=4, d=4).add()
    made.busy["m"] = True
    return made.run()


def stand_in(world):
    """The spare worker, and the one that it stands in for."""
    (spare,) = [machine for name, machine in world.machines.items() if name not in world.route()]
    return spare, next(
        world.machines[name] for name in world.route() if world.machines[name].holds() == spare.holds()
    )


def epoch(world):
    return world.view().rings[0].epoch


def pinned(*ranges, **traits):
    made = World()
    for number, layers in enumerate(ranges):
        made.join(f"w{number}", pins=[layers], **traits)
    return made.run(2)


def test_a_warm_stand_in_joins_in_the_very_next_decision_and_nothing_is_loaded(world):
    (spare, lost), before = stand_in(world), epoch(world)
    world.lose(lost.name)
    loads = world.loads
    (ring,) = world.run().view().rings
    assert spare.name in [each.worker for each in ring.members]
    assert ring.epoch > before
    assert world.run(60).loads == loads


@pytest.mark.parametrize("index", range(3))
def test_the_spare_takes_any_lost_stage_and_the_survivors_keep_their_layers(world, index):
    (spare, _), route = stand_in(world), world.route()
    world.lose(route[index])
    loads = {name: count for name, count in world.loads.items() if name != spare.name}
    assert world.run().view().state == "loading"
    assert world.run(2).route() == [*route[:index], spare.name, *route[index + 1 :]]
    assert loads.items() <= world.loads.items()


@pytest.mark.parametrize("spare", "abcd")
@pytest.mark.parametrize("index", range(3))
def test_they_keep_them_too_where_the_repair_waited_for_a_request(spare, index):
    world = World(**{name: 0 if name == spare else 4 for name in "abcd"}).add()
    world.join(spare, 4)
    route = world.run(4).route()
    world.lose(route[index])
    world.run(2).busy["m"] = True
    assert world.run(3).route() == [*route[:index], spare, *route[index + 1 :]]


def test_replacements_with_other_boundaries_and_a_second_loss_during_the_repair():
    world = World(a=6, b=6).add()
    world.busy["m"] = True
    head, tail = world.route()
    world.lose(tail)
    for name in "xyz":
        world.join(name, 3)
    world.run()
    world.lose(next(each.worker for each in world.view().parts if each.worker != head and not each.stand_in))
    assert len(world.run(3).route()) == 3


def test_survivors_move_their_boundaries_at_once_for_a_request_and_else_wait_for_the_lost_worker():
    for busy in (True, False):
        world = World(a=8, b=8).add()
        world.join("c", 4)
        world.run(3).busy = {"m": True} if busy else {}
        world.lose(max("ab", key=lambda name: len(range(*world.machines[name].holds()[0]))))
        assert bool(world.run(4).route()) == busy
        assert len(world.run(10).route()) == 2


def test_with_no_replacement_the_gap_is_shown_and_the_survivors_wait():
    world = World(a=4, b=4, c=4).add()
    middle = world.lose(world.route()[1])
    loads, view = world.loads, world.run(100).view()
    assert (view.state, view.gaps, view.rings) == ("unavailable", (BlockRange(4, 8),), ())
    world.join(middle.name, 4)
    assert len(world.run(3).route()) == 3
    assert loads.items() <= world.loads.items()


def test_a_pause_takes_a_stage_out_of_its_ring(world):
    _, paused = stand_in(world)
    paused.lending = Lending("paused")
    assert len(world.run(2).route()) == 3
    assert paused.name not in world.route()


def test_a_suspect_is_named_and_routed_around(world):
    route = world.route()
    world.machines[route[0]].complain(suspect=1)
    world.run(3)
    assert len(world.route()) == 3
    assert route[1] not in world.route()
    assert [(each.worker, each.reason) for each in world.view().passed_over] == [
        (route[1], "it broke its ring: it returned NaN")
    ]
    before = epoch(world)
    assert epoch(world.run(200)) == before


def test_a_suspect_with_no_replacement_is_tried_again_ever_less_often_and_restarted():
    world = World(a=6, b=6).add()
    head, tail = (world.machines[name] for name in world.route())
    world.busy["m"], waits = True, []
    for _ in range(3):
        head.complain(suspect=1)
        waits.append(next(second for second in range(99) if world.run().route()))
    assert waits[0] < waits[1] < waits[2]
    assert tail.loads == 3
    assert head.loads == 1


@pytest.mark.parametrize("suspect", [None, 99, -1])
def test_a_lost_hop_makes_the_same_ring_again(world, suspect):
    route, before = world.route(), epoch(world)
    world.machines[route[1]].complain(suspect)
    assert world.run(2).route() == route
    assert epoch(world) > before


def test_a_restarted_engine_makes_a_new_epoch_with_a_new_secret(world):
    (before,) = world.memory.rings
    machine = world.machines[world.route()[2]]
    machine.load(*machine.models.values())
    (after,) = world.run(2).memory.rings
    assert after.ring.epoch > before.ring.epoch
    assert after.ring.secret != before.ring.secret
    assert not stand_in(world)[0].assign.rings


def test_a_ring_that_never_closes_is_formed_again():
    world = pinned((0, 6), (6, 12))
    head = world.machines["w0"]
    head.obey = lambda assign: None
    head.complain(None)
    first = epoch(world.run(2))
    assert epoch(world.run(20)) == first < epoch(world.run(10))


def test_a_restarted_server_loads_nothing_again_though_workers_return_one_by_one(world):
    route, before, loads = world.route(), epoch(world), world.loads
    world.restart()
    away, world.machines, world.busy = world.machines, {}, {}
    assert world.run().view().state == "loading"
    for name in sorted(away, key=lambda name: name in route):
        world.machines[name] = away[name]
        world.run()
    assert len(world.run(20).route()) == 3
    assert epoch(world) > before
    assert world.loads == loads


def test_a_false_epoch_cannot_push_the_others_past_what_a_frame_holds():
    world = pinned((0, 6))
    liar = world.join("liar", pins=[(6, 12)])
    liar.put(replace(*liar.models.values(), ring=RingReport(2**64 - 1, "joining")))
    assert epoch(world.run()) < 2**62


def test_pinned_ranges_make_a_ring_and_a_spare_one_stands_in():
    world = pinned((0, 4), (4, 12), (4, 9), (9, 12))
    assert world.route() == ["w0", "w1"]
    world.lose("w1")
    assert world.run(2).route() == ["w0", "w2", "w3"]


def test_pinned_ranges_that_leave_gaps_show_the_missing_layers():
    view = pinned((0, 4), (6, 10)).view()
    assert (view.state, view.gaps) == ("unavailable", (BlockRange(4, 6), BlockRange(10, 12)))
    assert view.problem == "No worker holds layers 4:6, 10:12."
    assert "overlap" in pinned((0, 7), (6, 12)).view().problem


def test_a_part_with_other_weights_is_refused_by_name():
    world = pinned((0, 6))
    world.join("odd", pins=[(6, 12)], weights="other")
    view = world.run(2).view()
    assert (view.state, view.rings) == ("unavailable", ())
    assert view.problem.startswith("odd holds layers 6:12 of another revision, dtype or quantisation than w0")


def test_a_request_loads_pinned_parts_that_are_idle():
    world = pinned((0, 6), (6, 12))
    world.machines["w1"].nudge(Unload("m"))
    assert world.run(5).view().state == "idle"
    world.busy["m"] = True
    assert world.run(3).route() == ["w0", "w1"]


def test_the_pool_fills_what_pins_leave_of_an_added_model():
    world = pinned((0, 5))
    world.join("free", 8)
    assert world.add().route() == ["w0", "free"]


def test_a_guest_is_in_a_ring_only_while_no_member_can_take_its_place():
    world = pinned((0, 6))
    world.join("stranger", pins=[(6, 12)], guest=True)
    assert world.run(2).route() == ["w0", "stranger"]
    assert world.view().needs_guests
    world.join("friend", pins=[(6, 12)])
    assert world.run(2).route() == ["w0", "friend"]
    assert not world.view().needs_guests
