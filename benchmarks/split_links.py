"""Time a model split over a slow link, beside what `plan` predicted before it was loaded.

Two workers of one thread each run on this machine. One reaches the server through a proxy, and hops are
relayed, so a token crosses the proxy once each way. Its compute is its time on one worker that holds the
whole model, measured in turn with it. The exit status is 1 if a token behind a delay costs more than its
compute and the delays plus 10%, or if a prediction is out by more than 25%.
"""

import argparse
import sys
from statistics import mean, median
from typing import NamedTuple

from split_pool import MODEL, Pool, fresh_prompt, pool, slow_link

LINKS = {"10ms": (0.01, None), "100ms": (0.1, None), "5Mbit": (0.0, 5e6 / 8)}  # seconds, and bytes a second
OVERHEAD, ERROR = 0.1, 0.25
PROMPT_TOKENS, ANSWER_TOKENS = 125, 24


class Trial(NamedTuple):
    """In seconds."""

    compute: float
    token: float
    predicted_token: float
    prompt_tokens: int
    wait: float
    predicted_wait: float


def token_seconds(on: Pool) -> float:
    return mean(on.answer(fresh_prompt(PROMPT_TOKENS), ANSWER_TOKENS).gaps)


def measure(whole: Pool, delay: float, rate: float | None, rounds: int) -> Trial:
    with pool(whole.model) as split, slow_link(split.url, delay, rate) as far:
        split.add_worker("far", split=True, relayed=True, url=far)
        split.add_worker("near", split=True, relayed=True)
        plan = split.plan()
        if not (plan.tokens_per_second and plan.prompt_tokens and plan.prompt_seconds):
            sys.exit(f"error: the plan has no forecast: {plan}")
        split.load(members=2)
        split.answer(fresh_prompt(8), 2)
        computes, tokens = zip(
            *[(token_seconds(whole), token_seconds(split)) for _ in range(rounds)], strict=True
        )
        wait = median(split.answer(fresh_prompt(plan.prompt_tokens), 1).first_token for _ in range(rounds))
    return Trial(
        median(computes),
        median(tokens),
        1 / plan.tokens_per_second,
        plan.prompt_tokens,
        wait,
        plan.prompt_seconds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    missed = False

    def show(what: str, measured: float, other: str, figure: float, *, met: bool) -> None:
        nonlocal missed
        missed |= not met
        print(f"  {what:<28}{measured:8.2f}  {other:<10}{figure:8.2f}{'  missed' * (not met)}", flush=True)

    with pool(args.model) as whole:
        whole.add_worker("whole", split=False)
        whole.load(members=1)
        whole.answer(fresh_prompt(8), 2)
        for name in args.links:
            delay, rate = LINKS[name]
            trial = measure(whole, delay, rate, args.rounds)
            print(f"{args.model}, {name} each way. A token's compute takes {1000 * trial.compute:.1f} ms")
            if rate is None:
                allowed = (trial.compute + 2 * delay) * (1 + OVERHEAD)
                show("a token, ms", 1000 * trial.token, "allowed", 1000 * allowed, met=trial.token <= allowed)
            for what, measured, predicted in (
                ("tokens/s", 1 / trial.token, 1 / trial.predicted_token),
                (f"wait for {trial.prompt_tokens} tokens, s", trial.wait, trial.predicted_wait),
            ):
                show(what, measured, "predicted", predicted, met=abs(predicted / measured - 1) <= ERROR)
    sys.exit(missed)


if __name__ == "__main__":
    main()
