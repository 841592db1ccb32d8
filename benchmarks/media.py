"""What the pool adds to a media call: each is timed through a server and a worker, and in its own library.

    python benchmarks/media.py embedding rerank --json media.json

The server, the worker and the client are separate processes on this machine, so run it when that is idle.
"""

import argparse
import json
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx2
from direct import running
from media_cases import SUITES, Case, Suite

from gpupool import Client
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError

SHARE, SECONDS = 1.1, 0.010  # a call may take that many times the library's time, plus that long
_REST = 0.02  # seconds between calls, in which the other side's threads stop spinning
_WARM_UPS = 1


@contextmanager
def pool(scratch: Path, kind: str, model: str) -> Iterator[httpx2.Client]:
    """A client of a server whose one worker serves the model."""
    key, home = secrets.token_urlsafe(), scratch / "server"
    (config := scratch / "worker.yaml").write_text(json.dumps({"engines": {kind: {"model_id": model}}}))
    with (
        running(home, ["server", "--port", "0"], {"GPUPOOL_ADMIN_KEY": key}, DataDir(home).url) as url,
        Client(url, key) as admin,
        httpx2.Client(base_url=url, headers={"X-API-Key": key}, timeout=600, trust_env=False) as http,
    ):
        join = ["worker", "--server", url, "--join", admin.create_invite().token, "--config", str(config)]
        with running(scratch / "worker", join, {}, lambda: any(w.loaded_models for w in admin.workers())):
            yield http


def measure(case: Case, http: httpx2.Client, pairs: int, seconds: float) -> dict[str, list[float]]:
    """Each call's seconds. The two take turns at going first, so that drift favours neither."""
    calls: dict[str, Callable[[], object]] = {"library": case.library, "pool": lambda: case.pool(http)}
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.monotonic() + seconds
    for pair in range(_WARM_UPS + pairs):
        for name in sorted(calls, reverse=pair % 2 == 1):
            time.sleep(_REST)
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
        if pair >= _WARM_UPS + 2 and time.monotonic() > deadline:
            break
    return {name: each[_WARM_UPS:] for name, each in times.items()}


def report(kind: str, case: Case, times: dict[str, list[float]]) -> str:
    library, through = median(times["library"]), median(times["pool"])
    most = library / case.speedup if case.speedup else SHARE * library + SECONDS
    return (
        f"{kind:<10}{case.name:<34}{len(times['pool']):>6}{1000 * library:>10.1f}{1000 * through:>10.1f}"
        f"{through / library:>7.2f}{1000 * most:>10.1f}  {'met' if through <= most else 'missed'}"
    )


def run(kind: str, suite: Suite, pairs: int, seconds: float) -> dict[str, dict[str, list[float]]]:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        model, cases = suite(Path(scratch))
        with pool(Path(scratch), kind, model) as http:
            for case in cases:
                results[case.name] = measure(case, http, pairs, seconds)
                print(report(kind, case, results[case.name]), flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--pairs", type=int, default=60, help="of calls, for each case")
    parser.add_argument("--seconds", type=float, default=20, help="after which a case starts no other pair")
    parser.add_argument("--json", type=Path, help="where to write every call's time")
    args = parser.parse_args()
    if unknown := set(args.types) - SUITES.keys():
        parser.error(f"there is no case for {', '.join(sorted(unknown))}")
    print("Medians, in milliseconds")
    print(f"{'type':<10}{'case':<34}{'pairs':>6}{'library':>10}{'pool':>10}{'ratio':>7}{'target':>10}")
    try:
        results = {kind: run(kind, SUITES[kind], args.pairs, args.seconds) for kind in args.types or SUITES}
    except GpupoolError as error:
        sys.exit(f"error: {error}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
