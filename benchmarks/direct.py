"""What the server costs: the batch workload of `gpupool bench`, through it and straight to the same worker.

    python benchmarks/direct.py --json direct.json

The server, the worker and the client are separate processes on this machine, so run it when that is idle.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from paired import report_pairs

from gpupool import Client
from gpupool.cli.terminal import tell
from gpupool.client.address import Address, api_url
from gpupool.client.bench import WORKLOADS, Bench
from gpupool.client.endpoint import Endpoint
from gpupool.client.errors import RequestError
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.hub import fetch_model

T = TypeVar("T")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.95
_START_SECONDS = 120


@contextmanager
def running(
    folder: Path, words: list[str], variables: dict[str, str], ready: Callable[[], T | None]
) -> Iterator[T]:
    """Run a gpupool command, and give what `ready` gives once that is something."""
    folder.mkdir()
    command = [sys.executable, "-m", "gpupool", *words, "--data-dir", str(folder)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GPU")} | variables
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (found := ready()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise GpupoolError(f"The {words[0]} did not start:\n{(folder / 'log').read_text()}")
                time.sleep(0.2)
            yield found
        finally:
            process.terminate()


@contextmanager
def both_ways(scratch: Path, model: str) -> Iterator[dict[str, Address]]:
    """A server with one worker: its address, and the worker's own with a ticket."""
    key = secrets.token_urlsafe()

    def direct() -> Address | None:
        with suppress(RequestError):
            if any(worker.loaded_models for worker in admin.workers()):
                nearest = admin.nearest()
                return Address(api_url(nearest.direct_url), nearest.ticket)
        return None

    home = scratch / "server"
    with (
        running(home, ["server", "--port", "0"], {"GPUPOOL_ADMIN_KEY": key}, DataDir(home).url) as url,
        Client(url, key) as admin,
    ):
        join = ["worker", "--server", url, "--join", admin.create_invite().token, "--model", model]
        settings = {"GPU_DIRECT_ENABLED": "true", "GPU_DIRECT_PORT": "0"}
        with running(scratch / "worker", join, settings, direct) as own:
            yield {"server": Address(api_url(url), key), "direct": own}


def measure(addresses: dict[str, Address], pairs: int, seconds: float) -> dict[str, list[float]]:
    """Tokens a second in each round. The two take turns at going first, so that drift favours neither."""
    with Endpoint(addresses["server"]) as server, Endpoint(addresses["direct"]) as direct:
        model = server.first_model()
        benches = {"server": Bench(server, model), "direct": Bench(direct, model)}
        for bench in benches.values():
            bench.fit_prompts()
            bench.warm_up()
        deadline = time.monotonic() + seconds
        for pair in range(pairs):
            tell(f"pair {pair + 1} of at most {pairs}")
            for name in sorted(benches, reverse=pair % 2 == 1):
                benches[name].batch()
            if time.monotonic() > deadline:
                break
        return {name: bench.samples["batch"] for name, bench in benches.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--pairs", type=int, choices=range(1, 41), default=16, metavar="1-40", help="of rounds"
    )
    parser.add_argument(
        "--seconds", type=float, default=220, help="after which no pair starts; a ticket lasts 300"
    )
    parser.add_argument("--json", type=Path, help="where to write every round")
    args = parser.parse_args()
    try:
        model = str(fetch_model(args.model).resolve())
        with tempfile.TemporaryDirectory() as scratch, both_ways(Path(scratch), model) as addresses:
            speeds = measure(addresses, args.pairs, args.seconds)
    except GpupoolError as error:
        sys.exit(f"error: {error}")
    report_pairs(args.model, WORKLOADS["batch"].work, speeds, "server", "direct", TARGET, args.json)


if __name__ == "__main__":
    main()
