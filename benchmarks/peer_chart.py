"""Draws the results of `peers.py run` as an SVG of bars, in colours that suit light and dark pages.

python benchmarks/peer_chart.py results.json docs/peers.svg
"""

import argparse
from html import escape
from pathlib import Path

from peer_results import FIGURES, OURS, Results, medians

from gpupool.client.bench import Report

PANELS = [
    ("One stream", "single", 16),
    ("First token", "first_token", 16),
    ("16 at once", "batch", 16),
    ("16 that share a prefix", "prefix", 16),
    ("4,000-token prompt: first token", "long_first_token", 16),
    ("Longest gap in streams beside it", "longest_gap", 16),
    ("8-bit weights: one stream", "single", 8),
    ("8-bit weights: 16 at once", "batch", 8),
    ("4-bit weights: one stream", "single", 4),
    ("4-bit weights: 16 at once", "batch", 4),
]
NAMES = {
    "llamacpp": "llama.cpp",
    "llamacpp-q8_0": "llama.cpp Q8_0",
    "llamacpp-q4_0": "llama.cpp Q4_0",
    "ollama": "Ollama",
    "vllm": "vLLM",
}
INK, OUR_COLOUR, PEER_COLOUR = "#768390", "#2f81f7", "#959da5"
COLUMNS, WIDTH, LABEL, BAR, LINE = 2, 440, 112, 250, 22  # the last four in pixels


def panel(title: str, key: str, bits: int, values: dict[str, float]) -> list[str]:
    workload = FIGURES[key]
    hint = f"{workload.unit}, {'more' if workload.higher_is_better else 'less'} is better"
    parts = [f'<text y="16"><tspan font-weight="bold">{title}</tspan><tspan dx="8">{hint}</tspan></text>']
    for line, (name, value) in enumerate(values.items(), start=1):
        top, length = line * LINE + 6, BAR * value / max(values.values())
        label = escape("gpupool" if name == OURS[bits] else NAMES.get(name, name))
        colour = OUR_COLOUR if name == OURS[bits] else PEER_COLOUR
        number = f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
        parts += [
            f'<text x="{LABEL - 8}" y="{top + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{LABEL}" y="{top}" width="{length:.1f}" height="16" rx="2" fill="{colour}"/>',
            f'<text x="{LABEL + length + 6:.1f}" y="{top + 13}">{number}</text>',
        ]
    return parts


def chart(reports: dict[str, Report]) -> str:
    drawn = [(*each, values) for each in PANELS if (values := medians(reports, *each[1:]))]
    parts, top = [], 8
    for first in range(0, len(drawn), COLUMNS):
        row = drawn[first : first + COLUMNS]
        for column, each in enumerate(row):
            parts += [f'<g transform="translate({8 + column * WIDTH} {top})">', *panel(*each), "</g>"]
        top += LINE * (2 + max(len(values) for *_, values in row))
    size = f'viewBox="0 0 {COLUMNS * WIDTH} {top}" width="{COLUMNS * WIDTH}" height="{top}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style} role="img">'
    return "\n".join([opening, "<title>gpupool beside other servers</title>", *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    args.svg.write_text(chart(Results.read(args.results).servers))


if __name__ == "__main__":
    main()
