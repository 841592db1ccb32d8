"""The planner's time for a model of 80 layers on seeded pools of 200 workers.

python benchmarks/planner.py
"""

import random
import sys
import time
from functools import partial
from itertools import combinations

from gpupool.modelspec.footprint import Footprint
from gpupool.planning import Host, Link, Links, Pace, place

GB = 2**30
WORKERS, SEEDS, TARGET_SECONDS = 200, 3, 1.0
# Llama 3's 70B model in 16 bits, with a context of 8,192 tokens.
MODEL = Footprint(
    (1_711_308_800,) * 80,
    4_202_708_992,
    8192,
    2048,
    hidden=8192,
    output_bytes=2_101_346_304,
    layer_flops=1.7e9,
)
POOLS = {"8 to 80 GB": (8, 12, 16, 24, 48, 80), "8 to 24 GB": (8, 12, 16, 24), "2 to 6 GB": (2, 4, 6)}


def make_pool(seed: int, sizes: tuple[int, ...]) -> tuple[list[Host], Links]:
    rng = random.Random(seed)
    distances = [rng.uniform(0.005, 0.25) for _ in range(7)]  # of each region from the server
    regions = [rng.randrange(len(distances)) for _ in range(WORKERS)]
    hosts = [
        Host(
            str(number),
            f"worker {number}",
            free=rng.choice(sizes) * GB,
            on_card=True,
            pace=Pace(rng.uniform(200e9, 1000e9), rng.uniform(10e12, 100e12)),
            uplink=Link(distances[region] + rng.uniform(0, 0.02), rng.uniform(1e6, 1e8)),
            region=str(region),
            reachable=rng.random() < 0.7,
        )
        for number, region in enumerate(regions)
    ]
    links = {
        (one.id, other.id): Link(rng.uniform(0.001, 0.03), rng.uniform(1e6, 1e8))
        for one, other in combinations(hosts, 2)
        if one.region == other.region and other.reachable and rng.random() < 0.2
    }
    return hosts, links


def main() -> int:
    slowest = 0.0
    print(f"{'Workers of':<12}{'seed':>5}{'stages':>8}{'tokens/s':>10}{'plan, s':>9}{'repair, s':>11}")
    for name, sizes in POOLS.items():
        for seed in range(SEEDS):
            hosts, links = make_pool(seed, sizes)
            planning = partial(place, MODEL, links=links)
            started = time.perf_counter()
            plan = planning(hosts)
            planned = time.perf_counter()
            rest = [host for host in hosts if host.id != plan.stages[0].host]
            repaired = planning(rest, held=plan.stages, improve=False)
            seconds = planned - started, time.perf_counter() - planned
            if not (plan.forecast and repaired.stages):
                raise SystemExit(f"No plan for {name}, seed {seed}")
            speed = plan.forecast.tokens_per_second
            print(
                f"{name:<12}{seed:>5}{len(plan.stages):>8}{speed:>10.2f}{seconds[0]:>9.2f}{seconds[1]:>11.2f}"
            )
            slowest = max(slowest, *seconds)
    print(f"The slowest took {slowest:.2f} s. The target is under {TARGET_SECONDS:g} s.")
    return int(slowest >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
