"""Time the first token of a long prompt: prefilled, and with its prefix back from each tier of the KV cache.

The device's cache holds one prompt, and two take turns in it, so each restore also evicts the other. The exit
status is 1 if a tier is not ten times quicker than the prefill, or if an answer differs from the cold one.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpupool.hub import fetch_model, weights_id
from gpupool.runtime.load import load_layers
from gpupool.runtime.options import DiskRoom, LoadOptions
from gpupool.runtime.paged_model import PagedModel
from gpupool.runtime.request import Request
from gpupool.runtime.runner import Runner

TARGET = 10
QUESTION, ANSWER = 8, 8  # tokens after the prefix
ROOM = 2**33


class Turn(NamedTuple):
    seconds: float  # to the first token
    answer: list[tuple[int, float]]  # tokens and their log probabilities
    from_ram: int  # tokens
    from_disk: int


def ask(runner: Runner, prompt: list[int]) -> Turn:
    before, began, seconds = runner.stats, time.perf_counter(), 0.0
    answer: list[tuple[int, float]] = []
    runner.add(Request(0, prompt, ANSWER, logprobs=0))
    while runner.busy:
        runner.launch()
        for progress in runner.collect():
            seconds = seconds or time.perf_counter() - began
            answer += zip(progress.tokens, (score.logprob for score in progress.scores), strict=True)
    after = runner.stats
    return Turn(seconds, answer, after.ram_hits - before.ram_hits, after.disk_hits - before.disk_hits)


@contextmanager
def serving(folder: Path, layers: int, options: LoadOptions) -> Iterator[tuple[PagedModel, Runner]]:
    model = load_layers(folder, range(layers), options)
    with closing(model.alone()) as runner:
        ask(runner, list(range(64)))
        yield model, runner


def leave_page_cache(folder: Path) -> None:
    for file in folder.iterdir():
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder: Path, prefix: int, rounds: int, pages: Path) -> dict[str, list[Turn]]:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    layers, draw = config["num_hidden_layers"], random.Random(0)
    prompts = [draw.choices(range(config["vocab_size"]), k=prefix + QUESTION) for _ in range(2)]
    one_prompt = LoadOptions(context=prefix + QUESTION + ANSWER, max_batch=1, kv_ram_bytes=0)
    turns: dict[str, list[Turn]] = {}
    with serving(folder, layers, replace(one_prompt, kv_ram_bytes=ROOM)) as (_, runner):
        turns["prefill"] = [ask(runner, prompt) for prompt in prompts]
        turns["RAM"] = [ask(runner, prompt) for prompt in prompts * rounds]
    on_disk = replace(one_prompt, kv_disk=DiskRoom(pages, ROOM, weights_id(folder)))
    with serving(folder, layers, on_disk) as (model, runner):
        turns["prefill"] += [ask(runner, prompt) for prompt in prompts]
        for held in (True, False) if sys.platform == "linux" else (True,):
            name = f"disk, {'in' if held else 'not in'} the system's page cache"
            for prompt in prompts * rounds:
                model.tiers.flush()
                if not held:
                    leave_page_cache(pages)
                turns.setdefault(name, []).append(ask(runner, prompt))
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prefix", type=int, default=4000, help="tokens: a multiple of 16")
    parser.add_argument("--rounds", type=int, default=2, help="of both prompts, for each tier")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as pages:
        turns = measure(fetch_model(args.model), args.prefix, args.rounds, Path(pages))
    cold = turns.pop("prefill")
    prefill, passed = statistics.median(turn.seconds for turn in cold), True
    print(f"{'prefill':40}{prefill * 1000:9,.0f} ms")
    for name, each in turns.items():
        seconds = statistics.median(turn.seconds for turn in each)
        restored = min(turn.from_ram if name == "RAM" else turn.from_disk for turn in each)
        same = all(turn.answer == cold[index % 2].answer for index, turn in enumerate(each))
        print(
            f"{name:40}{seconds * 1000:9,.0f} ms {prefill / seconds:6.1f} times quicker; slowest "
            f"{max(turn.seconds for turn in each) * 1000:,.0f} ms; {restored:,} tokens restored; "
            f"{'the same' if same else 'OTHER'} tokens and scores"
        )
        passed &= same and restored == args.prefix and prefill / seconds >= TARGET
    sys.exit(not passed)


if __name__ == "__main__":
    main()
