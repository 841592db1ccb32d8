"""The planner beside a search of every ring and every division, on seeded pools."""

import random
from itertools import permutations

import pytest

from gpupool.modelspec.footprint import Footprint
from gpupool.planning import Host, Link, Pace, Stage, place
from gpupool.planning.costs import Costs, crowding
from gpupool.protocol.rings import BlockRange

MB = 2**20


def random_pool(seed):
    rng = random.Random(seed)
    layers, uneven = rng.randint(4, 9), seed % 4 == 0
    sizes = tuple(rng.randint(60, 140) * MB if uneven else 100 * MB for _ in range(layers))
    head = rng.randint(20, 200) * MB
    model = Footprint(sizes, head, 2048, 1024, hidden=2048, output_bytes=head // 2, layer_flops=1e8)
    far = rng.choice([0.001, 0.02, 0.2])
    hosts = [
        Host(
            f"h{number}",
            f"h{number}",
            free=int(model.need(on_card=True) * rng.uniform(0.1, 0.7)),
            on_card=rng.random() < 0.5,
            pace=Pace(10 ** rng.uniform(9.7, 11.7), 1e12),
            uplink=Link(rng.uniform(0, far), 10 ** rng.uniform(5.7, 8)),
            region=rng.choice("ab"),
            reachable=rng.random() < 0.7,
        )
        for number in range(rng.randint(3, 6))
    ]
    links = {
        (one.id, other.id): Link(rng.uniform(0, far), 1e7) if rng.random() < 0.8 else None
        for one, other in permutations(hosts, 2)
        if other.reachable and rng.random() < 0.4
    }
    return model, hosts, links


def brute_force(model, hosts, links):
    costs = Costs(model, hosts, links)

    def scores(stages, start, rest):
        if start == model.layers:
            yield costs.seconds(stages) * crowding(len(stages))
        for host in rest:
            for end in range(start + 1, model.layers + 1):
                if model.need(range(start, end), host.on_card) > host.free:
                    break
                stage = Stage(host.id, BlockRange(start, end))
                yield from scores([*stages, stage], end, [each for each in rest if each is not host])

    return min(scores([], 0, hosts), default=None)


def assert_sound(model, hosts, plan):
    by_id = {host.id: host for host in hosts}
    bounds = [bound for stage in plan.stages for bound in (stage.layers.start, stage.layers.end)]
    assert [0, *bounds[1::2]] == [*bounds[::2], model.layers]
    placed = (*plan.stages, *plan.stand_ins)
    assert sorted([*(stage.host for stage in placed), *plan.passed_over]) == sorted(by_id)
    for stage in placed:
        host = by_id[stage.host]
        assert (
            stage.bytes == model.need(range(stage.layers.start, stage.layers.end), host.on_card) <= host.free
        )


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_within_five_percent_of_brute_force(first_seed):
    placed = 0
    for seed in range(first_seed, first_seed + 40):
        model, hosts, links = random_pool(seed)
        best, plan = brute_force(model, hosts, links), place(model, hosts, links)
        assert bool(plan.stages) == (best is not None), seed
        if best is None:
            extra = Host("extra", "extra", plan.missing_bytes, on_card=all(host.on_card for host in hosts))
            assert place(model, [*hosts, extra], links).stages, seed
        else:
            placed += 1
            assert_sound(model, hosts, plan)
            assert crowding(len(plan.stages)) / plan.forecast.tokens_per_second <= 1.05 * best, seed
    assert placed >= 20


def test_a_plan_is_kept_and_after_a_loss_repaired_whenever_the_rest_suffice():
    for seed in range(60):
        model, hosts, links = random_pool(seed)
        plan = place(model, hosts, links)
        held = (*plan.stages, *plan.stand_ins)
        assert place(model, hosts, links, held) == plan, seed
        for lost in plan.stages:
            rest = [host for host in hosts if host.id != lost.host]
            repaired = place(model, rest, links, held, improve=False)
            assert bool(repaired.stages) == bool(place(model, rest, links).stages), seed
            if repaired.stages:
                assert_sound(model, rest, repaired)
