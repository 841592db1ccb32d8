"""A seeded fault run on this machine. The exit status is 1 if a promise was broken."""

import argparse
import asyncio
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import msgspec
import pytest

from tests.faults import sabotage
from tests.faults.checker import check, summary
from tests.faults.history import History
from tests.faults.schedule import DECK, Cast, schedule


async def run(folder, seed, faults, sabotages):
    from tests.faults.cluster import cluster  # it imports torch
    from tests.faults.storm import storm

    async with (
        cluster(folder, Cast(), sabotages) as pool,
        storm(pool, seed, partial(print, flush=True)) as it,
    ):
        try:
            for rounds in schedule(seed, faults, pool.cast):
                if not await it.bout(rounds):
                    break
                breaches = check(it.history)
                print(f"{len(it.history.faults)} faults so far, and {len(breaches)} breaches", flush=True)
            await it.end()
        finally:
            (folder / "history.json").write_bytes(msgspec.json.encode(it.history))
    return it.history


def main():
    ways = sabotage.IN_REPLICAS | sabotage.IN_ENGINES
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=8 * len(DECK), help="default: %(default)s")
    parser.add_argument(
        "--sabotage", nargs="+", choices=ways, default=[], help="break the product on purpose"
    )
    parser.add_argument("--check", type=Path, metavar="FILE", help="only check an earlier run's history.json")
    args = parser.parse_args()
    if args.check:
        try:
            history = msgspec.json.decode(args.check.read_bytes(), type=History)
        except (OSError, msgspec.DecodeError) as error:
            sys.exit(f"error: {args.check} cannot be read as a history: {error}")
    else:
        folder = Path(tempfile.mkdtemp(prefix="gpupool-faults-"))
        print(f"The logs and the history go to {folder}", flush=True)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so its servers end too
        try:
            history = asyncio.run(run(folder, args.seed, args.faults, args.sabotage))
        except pytest.skip.Exception as missing:
            sys.exit(f"error: {missing}")
    breaches = check(history)
    print(summary(history), *(f"{each.promise}: {each.detail}" for each in breaches), sep="\n")
    print(f"FAILED: {len(breaches)} breaches" if breaches else "Every promise was kept")
    sys.exit(bool(breaches))


if __name__ == "__main__":
    main()
