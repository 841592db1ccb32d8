"""Which faults strike, where, and for how long: a pure function of the seed."""

import random
from typing import NamedTuple

from gpupool.protocol.timing import Timing

# The product's own, but for quicker beats and a shorter patience with silence and stuck engines.
TIMING = {"beat": 0.25, "silence": 3.0, "stuck": 10.0, "stuck_per_token": 0.02}
STAGES_NEEDED = 3


class Cast(NamedTuple):
    replicas: tuple[str, ...] = ("replica-1", "replica-2", "replica-3")
    workers: tuple[str, ...] = ("whole-1", "whole-2", "whole-3")
    stages: tuple[str, ...] = ("stage-1", "stage-2", "stage-3", "stage-4", "stage-5")


class Blow(NamedTuple):
    part: str
    action: str
    target: str
    delay: float = 0.0  # seconds into its round
    seconds: float = 0.0  # until it is undone


# One engine is killed in each bout and no more, since a request under which two die is rightly failed.
DECK = (
    *[("worker", "kill"), ("worker", "freeze"), ("stage", "freeze"), ("replica", "kill")] * 2,
    *[("stage", "kill")] * 3,
    ("replica", "freeze"),
    *((part, action) for part in ("engine", "nats", "postgres") for action in ("kill", "freeze")),
    *((part, action) for part in ("nats link", "postgres link") for action in ("cut", "swallow")),
    *[("worker link", "cut"), ("worker link", "swallow")] * 2,
)


def schedule(seed, faults, cast):
    """Bouts, each a list of rounds, each of up to three faults that overlap. A bout deals `DECK` once.

    The second bout also keeps a model's workers dead for longer than a stream waits.
    """
    chance, bouts = random.Random(seed), []
    for dealt in range(0, faults, len(DECK)):
        cards, rounds = chance.sample(DECK, min(len(DECK), faults - dealt)), []
        while cards:
            rounds.append(_round(chance, cards, cast))
        bouts.append(rounds)
    if len(bouts) > 1:
        seconds = Timing().resume_wait + TIMING["silence"]
        bouts[1].append([Blow("worker", "kill", name, 0.0, seconds) for name in cast.workers])
    return bouts


def _round(chance, cards, cast):
    machines = cast.workers + cast.stages
    targets = {"worker": cast.workers, "stage": cast.stages, "engine": machines, "worker link": machines}
    targets |= dict.fromkeys(("replica", "nats link", "postgres link"), cast.replicas)
    blows = []
    for _ in range(min(chance.choice((1, 2, 3, 3)), len(cards))):
        part, action = cards[-1]
        if not (
            free := [each for each in targets.get(part, (part,)) if all(each != b.target for b in blows)]
        ):
            break
        # A silence is as likely to end before it is noticed as after.
        longest = 1.0 if action in ("kill", "cut") else 2 * TIMING["silence"]
        blows.append(
            Blow(*cards.pop(), chance.choice(free), chance.uniform(0, 1), chance.uniform(0.1, longest))
        )
    return blows
