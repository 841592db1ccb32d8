"""Where the reconciler puts models, and when it loads and moves them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool.protocol.frames import Lending, Load
from gpupool.server.models import turns
from tests.server.models.simulated import GB, LAYERS, World, outline


def reasons(view):
    return {each.worker: each.reason for each in view.passed_over}


def test_a_model_that_fits_goes_whole_to_each_worker_that_holds_it_and_waits_for_a_request():
    world = World(big=20, exact=12, small=11)
    world.join("painter", 20, types=("image_gen",))
    world.join("full", 20, storage_bytes=GB)
    world.join("asleep", 20).lending = Lending("paused", "its owner paused it")
    view = world.add().view()
    assert {name for name, each in world.machines.items() if each.holds(state="idle")} == {"big", "exact"}
    assert (view.state, view.rings, set(world.loads.values())) == ("idle", (), {0})
    why = reasons(view)
    assert "11.0 GB" in why["small"]
    assert "12.0 GB" in why["small"]
    assert "type llm" in why["painter"]
    assert "storage.max_gb" in why["full"]
    assert "paused it" in why["asleep"]


def test_a_worker_is_told_whether_the_pool_has_any_model():
    world = World(one=1).run()
    assert world.machines["one"].assign.empty_pool
    assert not world.add().machines["one"].assign.empty_pool


def test_a_model_too_large_for_any_is_split_over_as_few_as_will_do():
    world = World(a=7, b=7, c=2).add()
    assert sorted(world.route()) == ["a", "b"]
    assert world.view().state == "ready"


def test_one_that_fits_nowhere_says_what_is_missing_and_is_placed_when_a_worker_comes():
    world = World(a=5, b=5)
    plan = world.plan()
    assert (plan.fits, plan.missing_bytes) == (False, 2 * GB)
    assert "int8" in [each.quantization for each in plan.alternatives]
    assert world.add().view().state == "unavailable"
    world.join("c", 5)
    assert len(world.run(3).route()) == 3


def test_a_family_that_cannot_be_split_is_refused_by_name():
    world = World(a=8, b=8).add(shape=outline(whole_only="the lfm2 family cannot be split"))
    assert world.view().state == "unavailable"
    assert "lfm2" in world.view().problem


def test_it_spills_to_ram_only_where_it_cannot_be_split():
    world = World()
    world.join("a", 8, spill_bytes=64 * GB)
    assert world.add().machines["a"].holds(state="idle") == ["all"]
    world.join("b", 8)
    world.run(40).busy["m"] = True
    assert sorted(world.run(3).route()) == ["a", "b"]


def test_two_cards_of_one_worker_make_a_ring_within_its_cap():
    assert World(rig=(7, 7)).add().route() == ["rig", "rig"]
    world = World()
    world.join("rig", (7, 7), cap_bytes=11 * GB)
    assert world.add().view().state == "unavailable"


def test_a_worker_without_access_is_passed_over_and_tried_again_later():
    world = World(a=7, b=7, c=7)
    world.machines["a"].failure = "m is gated"
    world.busy["m"] = True
    world.add().run(3)
    assert sorted(world.route()) == ["b", "c"]
    assert reasons(world.view())["a"] == "it has no access to the model: m is gated"
    assert not world.machines["a"].models
    world.machines["a"].failure = None
    assert world.run(70).machines["a"].holds()


def test_members_are_preferred_to_guests_and_a_guest_with_room_keeps_no_member_from_the_model():
    world = World(a=7, b=7)
    world.join("stranger", 20, guest=True)
    view = world.add().view()
    assert (sorted(world.route()), view.needs_guests) == (["a", "b"], False)
    assert world.machines["stranger"].holds(state="idle") == ["all"]
    world.lose("b")
    assert world.run().view().needs_guests


def test_a_worker_that_holds_it_whole_takes_over_only_once_the_model_is_quiet():
    world = World(a=7, b=7).add()
    world.busy["m"] = True
    big = world.join("big", 20)
    epoch = world.view().rings[0].epoch
    assert world.run(100).view().rings[0].epoch == epoch
    assert big.holds(state="idle") == ["all"]
    world.busy.clear()
    world.run(40)
    assert not world.machines["a"].models
    assert not world.view().rings


def test_a_worker_that_keeps_coming_and_going_disturbs_no_ring():
    world = World(a=5, b=5, c=5).add()
    before = world.loads, world.view().rings
    for _ in range(10):
        world.join("flaky", 9)
        world.run(20).lose("flaky")
        world.run(3)
    assert (world.loads, world.view().rings) == before


def test_a_split_model_is_unloaded_when_idle_and_loaded_by_a_request():
    world = World(a=7, b=7).add().run(int(turns.IDLE) + 30, step=10)
    assert (world.view().state, world.machines["a"].holds()) == ("idle", [])
    world.busy["m"] = True
    assert world.run(3).view().state == "ready"


def test_each_model_that_is_kept_loaded_has_one_copy_loaded_for_good():
    world = World(a=12, b=12).add("m", keep_loaded=True).add("n", keep_loaded=True).run(2000, step=100)
    assert [world.view(name).state for name in "mn"] == ["ready", "ready"]
    assert world.loads == {"a": 1, "b": 1}


def test_unloading_waits_for_running_tasks_and_lasts_until_the_next_request():
    for world in (World(a=7, b=7), World(a=12)):
        world.add(keep_loaded=True).busy["m"] = True
        world.unload()
        assert world.run(5).view().state == "ready"
        world.busy.clear()
        assert world.run(60).view().state == "idle"
        assert not world.machines["a"].holds()
        world.busy["m"] = True
        world.run(3).busy.clear()
        assert world.run(2000, step=100).view().state == "ready"


def test_split_models_that_do_not_fit_together_take_turns():
    world = World(a=7, b=7).add("m").add("n")
    world.busy = {"m": True, "n": True}
    ready = [[name for name in "mn" if world.view(name).state == "ready"] for _ in range(140) if world.run()]
    assert all(len(each) <= 1 for each in ready)
    assert min(ready.count(["m"]), ready.count(["n"])) >= turns.TURN
    assert max(world.loads.values()) <= 140 / turns.TURN + 2


def test_queued_work_does_not_put_out_a_model_in_live_use():
    world = World(a=7, b=7).add("m").add("n")
    world.busy = {"m": True}
    world.run(3).busy = {"n": False}
    assert world.run(int(turns.LIVE_USE) - 5).view("m").state == "ready"
    assert world.run(10).view("n").state == "ready"


def test_a_whole_model_that_is_asked_for_gets_the_memory_of_an_idle_split_one():
    world = World(a=7, b=7).add("m").add("small", shape=outline(5))
    assert (world.view("small").state, world.view("small").parts) == ("idle", ())
    world.busy["small"] = True
    world.run(2)
    assert world.machines["a"].holds("small", "idle") == ["all"]
    assert not world.machines["a"].holds("m")


def test_a_stand_in_makes_way_for_a_model_that_is_asked_for():
    world = World(a=6, b=6, spare=6).add("m")
    (spare,) = [machine for name, machine in world.machines.items() if name not in world.route()]
    assert spare.holds()
    world.busy = {"m": True}
    world.add("small", shape=outline(5)).busy["small"] = True
    world.run(2)
    spare.nudge(Load("small", "live"))
    world.run(2)
    assert [world.view(name).state for name in ("m", "small")] == ["ready", "ready"]


def test_new_options_replace_the_parts_and_removal_frees_the_workers():
    world = World(a=7, b=7).add().add(quantization="int8")
    assert [each.holds(state="idle") for each in world.machines.values()] == [["all"], ["all"]]
    world.models.clear()
    assert not any(each.models for each in world.run().machines.values())


def test_a_plan_is_what_adding_then_does():
    world = World(a=5, b=6, c=7, d=4)
    plan = world.plan()
    assert not any(each.models for each in world.run().machines.values())
    placed = world.add().view().parts
    assert [(each.worker, each.layers, each.stand_in) for each in plan.parts] == [
        (each.worker, each.layers, each.stand_in) for each in placed
    ]
    assert plan.tokens_per_second > 0
    assert plan.prompt_seconds > 0


EVENTS = st.tuples(
    st.sampled_from(["join", "join", "lose", "pause", "break", "restart", "ask", "wait"]),
    st.sampled_from("abcde"),
    st.integers(2, 13),
)


@settings(max_examples=30)
@given(st.lists(EVENTS, max_size=20))
def test_whatever_happens_no_card_is_overfilled_and_the_pool_comes_to_rest(events):
    world = World().add("m").add("n")
    for what, name, number in events:
        machine = world.machines.get(name)
        if what == "join" and not machine:
            world.join(name, number).links = len(world.memory.sent) + int(world.now)
        elif what == "lose" and machine:
            world.lose(name)
        elif what == "pause" and machine:
            machine.lending = Lending("paused" if number % 2 else "online")
        elif what == "break" and machine:
            machine.complain(number % 3)
        elif what == "restart":
            world.restart()
        elif what == "ask":
            world.busy = {"mn"[number % 2]: True}
        world.run(number if what == "wait" else 1)
        for each in world.machines.values():
            kept = sum(assigned.bytes for assigned in each.assign.models if assigned.loaded)
            assert kept <= each.capacity.cards[0].memory_bytes or each.lending.state == "paused"

    world.busy = {"m": True}
    settled = world.run(200, step=2).memory.sent
    assert world.run(40, step=2).memory.sent == settled
    lent = [
        each.capacity.cards[0].memory_bytes for each in world.machines.values() if each.lending == Lending()
    ]
    expected = ("ready", "loading") if max(lent, default=0) >= LAYERS * GB else ("ready",)
    assert world.view().state in (expected if sum(lent) >= LAYERS * GB else ("unavailable",))
