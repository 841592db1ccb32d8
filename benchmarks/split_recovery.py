"""Time the gap that a lost stage leaves when a stand-in is ready, and the speed at given rates of failure.

Four workers of one thread each run on this machine: two stages, and a stand-in for each. For a rate of one in
N steps, an answer has N tokens, and a stage's worker is killed at a random one: the head and the last stage
in turn. It is started again between answers, untimed, so a stand-in is always ready. Each answer is compared
with an undisturbed one of the same length. The exit status is 1 if the gap in a short answer reaches 3 s.
"""

import argparse
import random
import sys
from statistics import mean

from split_pool import MODEL, Answer, Pool, fresh_prompt, pool

LONGEST_GAP = 3.0  # seconds
SHORT = 100  # tokens. A longer answer's gap is mostly the prefill of what it has said so far
PROMPT_TOKENS = 125


def disturbed(on: Pool, member: int, at: int, tokens: int) -> Answer:
    victim = on.workers[on.ready(stand_ins=2).rings[0].members[member].worker]
    answer = on.answer(
        fresh_prompt(PROMPT_TOKENS), tokens, lambda count: count == at and victim.process.kill()
    )
    if answer.recoveries != 1:
        sys.exit(f"error: the answer was recovered {answer.recoveries} times, not once")
    victim.kill()
    victim.start()
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", nargs="+", type=int, default=[100, 1000], help="for each failure")
    parser.add_argument("--trials", type=int, default=4, help="for each rate")
    parser.add_argument("--seed", type=int, default=0, help="of the tokens at which stages fail")
    args = parser.parse_args()
    draw, missed = random.Random(args.seed), False
    with pool(args.model) as split:
        for name in ("one", "two", "three", "four"):
            split.add_worker(name, split=True)
        split.load(members=2, stand_ins=2)
        split.answer(fresh_prompt(8), 2)
        for steps in args.steps:
            print(f"{args.model}, one failure in {steps} steps")
            split.ready(stand_ins=2)
            steady, gaps = split.answer(fresh_prompt(PROMPT_TOKENS), steps).gaps, []
            for trial in range(args.trials):
                at = draw.randrange(2, steps - 4)
                answer = disturbed(split, trial % 2, at, steps)
                gaps += answer.gaps
                late = steps <= SHORT and max(answer.gaps) >= LONGEST_GAP
                missed |= late
                lost = ("head", "last stage")[trial % 2]
                print(
                    f"  {lost} killed at token {at}: a gap of {max(answer.gaps):.2f} s{'  too long' * late}"
                )
            print(
                f"  {1 / mean(gaps):.1f} tokens/s, against {1 / mean(steady):.1f} with no failure", flush=True
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
