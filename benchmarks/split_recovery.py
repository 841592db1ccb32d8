"""Time the gap that a lost stage leaves when a stand-in is ready, and the speed at given rates of failure.

Four workers of one thread each run on this machine: two stages, and a stand-in for each. For a rate of one in
N steps, an answer has N tokens, and a stage's worker is killed at a random one. A round has two answers: one
loses its head, and one its last stage. Both workers are then started again, untimed. The speed with no
failure is that of the same answers, less their gaps. It exits with 1 if a short answer's gap reaches 3 s.
"""

import argparse
import random
import sys
from statistics import mean

from split_pool import MODEL, Fault, Pool, fresh_prompt, pool

LONGEST_GAP = 3.0  # seconds
SHORT = 100  # tokens. A longer answer's gap is mostly the prefill of what it has said so far
PROMPT_TOKENS = 125
MEMBERS = ("head", "last stage")


def disturbed(on: Pool, member: int, at: int, tokens: int) -> list[float]:
    """The gaps between tokens, the longest last."""
    on.ready()
    answer = on.answer(fresh_prompt(PROMPT_TOKENS), tokens, Fault(member, at))
    if answer.recoveries != 1:
        sys.exit(f"error: the answer was recovered {answer.recoveries} times, not once")
    return sorted(answer.gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", nargs="+", type=int, default=[100, 1000], help="for each failure")
    parser.add_argument("--rounds", type=int, default=1, help="for each rate")
    parser.add_argument("--seed", type=int, default=0, help="of the tokens at which stages fail")
    args = parser.parse_args()
    draw, missed = random.Random(args.seed), False
    with pool(args.model) as split:
        for name in ("one", "two", "three", "four"):
            split.add_worker(name, split=True)
        split.load(members=2)
        split.answer(fresh_prompt(8), 2)
        for steps in args.steps:
            print(f"{args.model}, one failure in {steps} steps")
            steady, stalls = list[float](), list[float]()
            for _ in range(args.rounds):
                for worker in split.workers.values():
                    if worker.process.poll() is not None:
                        worker.start()
                for member, role in enumerate(MEMBERS):
                    at = draw.randrange(2, steps - 4)
                    *gaps, stall = disturbed(split, member, at, steps)
                    steady, stalls = [*steady, *gaps], [*stalls, stall]
                    missed |= (late := steps <= SHORT and stall >= LONGEST_GAP)
                    print(f"  {role} killed at token {at}: a gap of {stall:.2f} s{'  too long' * late}")
            speed = 1 / mean(steady + stalls)
            print(f"  {speed:.1f} tokens/s, against {1 / mean(steady):.1f} with no failure", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
