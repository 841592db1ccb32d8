"""Run gpupool and its 16-bit peers through the workloads of `gpupool bench`, one after another, on Linux.

    python benchmarks/peers.py setup
    python benchmarks/peers.py run --json results.json

The client and the server share the same two cores, so run it on an idle machine.
"""

import argparse
import json
import platform
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import psutil
from peer_servers import SERVED_NAME, SERVERS, THREADS, Layout, running
from peer_setup import PACKAGES, convert, install
from platformdirs import user_cache_path

from gpupool.cli.terminal import tell
from gpupool.client.bench import WORKLOADS, Report, run_workloads
from gpupool.client.endpoint import Endpoint, Message
from gpupool.errors import GpupoolError
from gpupool.hub import fetch_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(name: str, layout: Layout, rounds: int) -> Report:
    def answers(endpoint: Endpoint) -> None:
        list(endpoint.chat(SERVED_NAME, [Message(role="user", content="Hello")], max_tokens=1))

    tell(f"{name}: starting")
    with running(name, layout, answers) as (endpoint, _):
        return run_workloads(
            endpoint, SERVED_NAME, rounds=rounds, announce=lambda step: tell(f"{name}: {step}")
        )


def compare(reports: dict[str, Report]) -> dict[str, tuple[str, float]]:
    """For each workload, the best peer and gpupool's ratio to it. Above 1, gpupool is ahead."""
    best = {}
    for key, workload in WORKLOADS.items():
        peers = {name: value for name, report in reports.items() if (value := report.figures[key].median)}
        ours = peers.pop("gpupool", None)
        if ours and peers:
            ratios = {
                n: ours / value if workload.higher_is_better else value / ours for n, value in peers.items()
            }
            best[key] = min(ratios.items(), key=lambda item: item[1])
    return best


def table(reports: dict[str, Report]) -> str:
    rows = [["", *(f"{key.replace('_', ' ')} ({w.unit})" for key, w in WORKLOADS.items())], ["---"] * 5]
    for name, report in reports.items():
        rows.append([name, *(f"{f.median:.2f}" if f.median else "-" for f in report.figures.values())])
    if best := compare(reports):
        cells = (f"{best[key][1]:.2f}x {best[key][0]}" if key in best else "-" for key in WORKLOADS)
        rows.append(["gpupool to the best peer", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    notes = [f"\n- {name}, {note}" for name, report in reports.items() for note in report.notes]
    return "\n".join(lines) + "\n" + "".join(notes)


def run(names: list[str], layout: Layout, rounds: int, output: Path) -> bool:
    """Print the table and write the JSON. False if any server failed."""
    process = psutil.Process()
    process.cpu_affinity(process.cpu_affinity()[:THREADS])  # Every server inherits this.
    reports, failures = {}, {}
    for name in names:
        try:
            reports[name] = measure(name, layout, rounds)
        except GpupoolError as error:
            failures[name] = str(error)
            tell(f"{name}: {error}")
    print(table(reports))
    for name, failure in failures.items():
        print(f"- {name} was NOT measured: {failure}")
    results = {
        "model": MODEL,
        "threads": THREADS,
        "machine": platform.platform(),
        "packages": PACKAGES,
        "servers": {name: asdict(report) for name, report in reports.items()},
        "best_peer": {key: {"name": name, "ratio": ratio} for key, (name, ratio) in compare(reports).items()},
        "failures": failures,
    }
    output.write_text(json.dumps(results, indent=2) + "\n")
    tell(f"Every round is in {output}")
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["setup", "run"])
    parser.add_argument("--dir", type=Path, default=user_cache_path("gpupool") / "peers", help="of the peers")
    parser.add_argument(
        "--servers", nargs="+", choices=SERVERS, default=["gpupool", *PACKAGES, "vllm-compiled"]
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--json", type=Path, help="default: results.json, in the folder of the peers")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running server is stopped too
    try:
        layout = Layout(args.dir.expanduser().resolve(), fetch_model(MODEL))
        if args.action == "setup":
            install(layout)
            convert(layout)
        elif not run(args.servers, layout, args.rounds, args.json or layout.root / "results.json"):
            sys.exit(1)
    except GpupoolError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
