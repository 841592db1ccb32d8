"""Run gpupool and its peers through the same workloads, one after another, on Linux.

    python benchmarks/peers.py setup
    python benchmarks/peers.py run --json results.json

The workloads are those of `gpupool bench`, and a long prompt beside running streams. Quantised servers run
only single and batch. The client and the server share the same two cores, so run it on an idle machine.
"""

import argparse
import math
import platform
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
from peer_long_prompt import LONG_WORKLOADS, LongRound, long_prompt
from peer_results import Results, table
from peer_servers import QUANTISED, SERVED_NAME, SERVERS, THREADS, Layout, running
from peer_setup import FOLDER, MODEL, PACKAGES, convert, install

from gpupool.cli.terminal import tell
from gpupool.client.bench import Bench, Figure, Report
from gpupool.client.endpoint import Endpoint, EndpointError, Message
from gpupool.errors import GpupoolError
from gpupool.hub import fetch_model

USUAL = ["gpupool", "llamacpp", "ollama", "vllm", *QUANTISED]
WORKS = ["single", "batch", "prefix", "long"]  # the long prompt is last, since it may leave a slot slow


def measure(name: str, layout: Layout, options: argparse.Namespace) -> Report:
    def answers(endpoint: Endpoint) -> None:
        list(endpoint.chat(SERVED_NAME, [Message(role="user", content="Hello")], max_tokens=1))

    tell(f"{name}: starting")
    failures = []
    with running(name, layout, answers) as (endpoint, _):
        bench = Bench(endpoint, SERVED_NAME)
        long: list[LongRound] = []
        works = [bench.single, bench.batch]
        if name not in QUANTISED:
            works += [bench.prefix, lambda: long.append(long_prompt(endpoint, SERVED_NAME))]
        bench.fit_prompts()
        bench.warm_up()
        for workload, work in zip(WORKS, works, strict=False):
            deadline = time.monotonic() + options.patience
            for index in range(options.rounds if workload in options.workloads else 0):
                tell(f"{name}: {workload}, round {index + 1}")
                try:
                    bench.complete(workload, work)
                except EndpointError as error:  # the other rounds' figures stand
                    failures.append(f"{workload}: round {index + 1} FAILED: {error}")
                if time.monotonic() > deadline:
                    break
    report = bench.report()
    figures = {
        key: Figure(median(samples), workload.unit, list(samples))
        for (key, workload), samples in zip(LONG_WORKLOADS.items(), zip(*long, strict=True), strict=False)
    }
    return replace(report, figures=report.figures | figures, notes=report.notes + failures)


def run(options: argparse.Namespace, layout: Layout) -> bool:
    """Print the table and write the JSON. False if any server failed."""
    process = psutil.Process()
    process.cpu_affinity(process.cpu_affinity()[:THREADS])  # Every server inherits this.
    output = options.json or layout.root / "results.json"
    results = Results.read(output) if options.add else Results(MODEL, THREADS, platform.platform(), PACKAGES)
    for name in options.servers:
        try:
            results.servers[name] = measure(name, layout, options)
            results.failures.pop(name, None)
        except GpupoolError as error:
            results.failures[name] = str(error)
            tell(f"{name}: {error}")
        results.write(output)
    print(table(results.servers))
    for name, failure in results.failures.items():
        print(f"- {name} was NOT measured: {failure}")
    tell(f"Every round is in {output}")
    return not results.failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["setup", "run"])
    parser.add_argument("--dir", type=Path, default=FOLDER, help="of the peers")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=USUAL)
    parser.add_argument("--workloads", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument(
        "--patience", type=float, default=math.inf, help="seconds after which a workload gets no more rounds"
    )
    parser.add_argument("--json", type=Path, help="default: results.json, in the folder of the peers")
    parser.add_argument("--add", action="store_true", help="go on with the run that is in that file")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running server is stopped too
    try:
        layout = Layout(args.dir.expanduser().resolve(), fetch_model(MODEL))
        if args.action == "setup":
            install(layout)
            convert(layout)
        elif not run(args, layout):
            sys.exit(1)
    except (GpupoolError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
