"""How long a chat waits for its first token beside a running batch, as a ratio to its time on an idle pool.

    python benchmarks/chat_beside_batch.py --json chat_beside_batch.json

Idle time is taken before the batch and again after it is cancelled. Run it on an idle machine.
"""

import argparse
import json
import random
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from direct import MODEL, running

from gpupool import Client
from gpupool.cli.terminal import tell
from gpupool.client.address import Address, api_url
from gpupool.client.endpoint import Endpoint, Message
from gpupool.client.prompts import random_words
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.hub import fetch_model

TARGET = 3
WORDS = {"long": 95, "short": 5}  # SmolLM2's template adds 30 tokens
LINE_TOKENS = 64
_LONGEST_PAUSE = 1.0  # seconds before a chat, drawn so that it meets the engine at any point of a step

Samples = dict[str, list[float]]  # milliseconds, by prompt


@contextmanager
def pool(scratch: Path, model: str) -> Iterator[tuple[Client, Endpoint]]:
    key, home = secrets.token_urlsafe(), scratch / "server"
    with (
        running(home, ["server", "--port", "0"], {"GPUPOOL_ADMIN_KEY": key}, DataDir(home).url) as url,
        Client(url, key) as admin,
        Endpoint(Address(api_url(url), key)) as endpoint,
    ):
        join = ["worker", "--server", url, "--join", admin.create_invite().token, "--model", model]
        with running(scratch / "worker", join, {}, lambda: any(w.loaded_models for w in admin.workers())):
            yield admin, endpoint


class Chats:
    def __init__(self, endpoint: Endpoint) -> None:
        self.model = endpoint.first_model()
        self.prompt_tokens: dict[str, int] = {}
        self._endpoint = endpoint
        self._pauses = random.Random(0)

    def sample(self, rounds: int, into: Samples) -> None:
        for _ in range(rounds):
            for name in WORDS:
                time.sleep(self._pauses.uniform(0, _LONGEST_PAUSE))
                into[name].append(self.first_token(name))

    def first_token(self, name: str) -> float:
        messages = [Message(role="user", content=random_words(WORDS[name]))]
        options = {"max_tokens": 1, "temperature": 0, "stream_options": {"include_usage": True}}
        sent, arrivals = time.perf_counter(), []
        for piece in self._endpoint.chat(self.model, messages, **options):
            if piece.text or piece.finish_reason:
                arrivals.append(time.perf_counter())
            if piece.usage:
                self.prompt_tokens[name] = piece.usage.prompt_tokens
        return (arrivals[0] - sent) * 1000


def write_batch(path: Path, model: str, lines: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number in range(lines):
            messages = [{"role": "user", "content": random_words(WORDS["long"])}]
            body = {"model": model, "messages": messages, "max_tokens": LINE_TOKENS, "ignore_eos": True}
            print(
                json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}), file=file
            )


def measure(
    scratch: Path, admin: Client, chats: Chats, lines: int, rounds: int
) -> tuple[Samples, Samples, int]:
    """Idle, beside the batch, and how many of its lines finished meanwhile."""
    idle: Samples = {name: [] for name in WORDS}
    busy: Samples = {name: [] for name in WORDS}
    for name in (*WORDS, *WORDS):
        chats.first_token(name)
    tell("idle")
    chats.sample(max(rounds // 4, 1), idle)

    tell("beside the batch")
    write_batch(scratch / "batch.jsonl", chats.model, lines)
    batch = admin.submit_batch(scratch / "batch.jsonl")
    while not (batch := admin.get_batch(batch.id)).gpupool.running and not batch.ended:
        time.sleep(0.05)
    chats.sample(rounds, busy)
    batch = admin.get_batch(batch.id)
    if not batch.gpupool.queued or batch.request_counts.failed:
        raise GpupoolError("The batch did not keep the worker busy to the end. Give it more --lines")
    admin.cancel_batch(batch.id)

    tell("idle again")
    chats.first_token("long")  # waits out the batch's last step
    chats.sample(max(rounds // 4, 1), idle)
    return idle, busy, batch.request_counts.completed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lines", type=int, default=1000, help="in the batch")
    parser.add_argument(
        "--rounds",
        type=int,
        choices=range(1, 201),
        default=20,
        metavar="1-200",
        help="chats of each length beside it",
    )
    parser.add_argument("--json", type=Path, help="where to write every sample")
    args = parser.parse_args()
    try:
        model = str(fetch_model(args.model).resolve())
        with tempfile.TemporaryDirectory() as scratch, pool(Path(scratch), model) as (admin, endpoint):
            chats = Chats(endpoint)
            idle, busy, finished = measure(Path(scratch), admin, chats, args.lines, args.rounds)
    except GpupoolError as error:
        sys.exit(f"error: {error}")
    ratios = {name: median(busy[name]) / median(idle[name]) for name in WORDS}
    print(f"{args.model}; a batch of {args.lines} lines, of which {finished} finished meanwhile")
    print("prompt tokens   idle ms   beside ms   ratio   worst ratio")
    for name, ratio in ratios.items():
        quiet = median(idle[name])
        times = f"{quiet:>10.0f}{median(busy[name]):>12.0f}"
        print(f"{chats.prompt_tokens[name]:>13}{times}{ratio:>8.2f}{max(busy[name]) / quiet:>14.2f}")
    print(f"Medians, but for the last column. The target is a ratio of {TARGET} or less.")
    if args.json:
        samples = {"prompt_tokens": chats.prompt_tokens, "idle_ms": idle, "beside_ms": busy, "ratio": ratios}
        args.json.write_text(
            json.dumps({"model": args.model, "lines": args.lines} | samples, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
