"""The results of a comparison: their file, and gpupool's ratio to the best peer of the same precision."""

from pathlib import Path

import msgspec
from peer_long_prompt import LONG_WORKLOADS
from peer_servers import QUANTISED

from gpupool.client.bench import WORKLOADS, Report

FIGURES = WORKLOADS | LONG_WORKLOADS
OURS = {16: "gpupool", 8: "gpupool-int8", 4: "gpupool-int4"}  # by the bits in a weight


class Results(msgspec.Struct):
    model: str
    threads: int
    machine: str
    packages: dict[str, list[str]]
    servers: dict[str, Report] = {}
    failures: dict[str, str] = {}

    @classmethod
    def read(cls, path: Path) -> "Results":
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def bits_of(server: str) -> int:
    return QUANTISED.get(server, 16)


def medians(reports: dict[str, Report], key: str, bits: int) -> dict[str, float]:
    """One figure, for each server of that precision which has it."""
    figures = {name: report.figures.get(key) for name, report in reports.items() if bits_of(name) == bits}
    return {name: figure.median for name, figure in figures.items() if figure and figure.median}


def compare(reports: dict[str, Report], bits: int = 16) -> dict[str, tuple[str, float]]:
    """For each figure, the best peer and gpupool's ratio to it. Above 1, gpupool is ahead."""
    best = {}
    for key, workload in FIGURES.items():
        peers = medians(reports, key, bits)
        ours = peers.pop(OURS[bits], None)
        if ours and peers:
            ratios = {
                n: ours / value if workload.higher_is_better else value / ours for n, value in peers.items()
            }
            best[key] = min(ratios.items(), key=lambda item: item[1])
    return best


def table(reports: dict[str, Report]) -> str:
    rows = [["", *(f"{key.replace('_', ' ')} ({w.unit})" for key, w in FIGURES.items())]]
    rows.append(["---"] * len(rows[0]))
    for bits, ours in OURS.items():
        columns = [medians(reports, key, bits) for key in FIGURES]
        for name in (name for name in reports if bits_of(name) == bits):
            rows.append([name, *(f"{column[name]:.2f}" if name in column else "-" for column in columns)])
        if best := compare(reports, bits):
            cells = (f"{best[key][1]:.2f}x {best[key][0]}" if key in best else "-" for key in FIGURES)
            rows.append([f"{ours} to the best peer", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    notes = [f"\n- {name}, {note}" for name, report in reports.items() for note in report.notes]
    return "\n".join(lines) + "\n" + "".join(notes)
