"""Compare a model split over two workers with the same model on one, at one thread for each worker.

Both pools run on this machine, and take the standard single and batch workloads in turn. The exit status is 1
if two stages reach less than 0.85 of one worker's single speed, or less than 1.3 times its batch speed.
"""

import argparse
import sys
from statistics import median

from split_pool import MODEL, pool

from gpupool.client.bench import Bench
from gpupool.client.endpoint import Endpoint

TARGETS = {"single": 0.85, "batch": 1.3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--relayed", action="store_true", help="pass hops through the server")
    args = parser.parse_args()
    with (
        pool(args.model) as whole,
        pool(args.model) as split,
        Endpoint(whole.address) as to_whole,
        Endpoint(split.address) as to_split,
    ):
        whole.add_worker("whole", split=False)
        for name in ("one", "two"):
            split.add_worker(name, split=True, relayed=args.relayed)
        whole.load(members=1)
        members = split.load(members=2).rings[0].members
        benches = [Bench(endpoint, args.model) for endpoint in (to_whole, to_split)]
        for bench in benches:
            bench.fit_prompts()
            bench.warm_up()
        for measure in [Bench.single, Bench.batch] * args.rounds:
            for bench in benches:
                measure(bench)

    layers = " and ".join(f"{member.layers.start}:{member.layers.end}" for member in members)
    way = "relayed" if any(member.relayed for member in members) else "direct"
    print(f"{args.model}, layers {layers}, {way}, in tokens/s (median of {args.rounds})")
    print(f"{'':<8}{'one worker':>12}{'two stages':>12}{'ratio':>8}{'target':>8}")
    missed = False
    for name, target in TARGETS.items():
        one, two = (median(bench.samples[name]) for bench in benches)
        missed |= two / one < target
        print(
            f"{name:<8}{one:12.1f}{two:12.1f}{two / one:8.2f}{target:8.2f}{'  missed' * (two / one < target)}"
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
