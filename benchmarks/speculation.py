"""Time answers with speculation and without, in turn on one pool: at its best, and at its worst.

`editing` and `chat` split SmolLM2-360M over two workers of one thread each, 100 ms apart each way. `editing`
drafts from n-grams, and `chat` with SmolLM2-135M. A time is that of a whole answer, its prefill included.

`whole` and `split` look for losses where trips are cheap: on SmolLM2-135M, with drafts that fail or that
have no room to help. The exit status is 1 if a target is missed, or if an answer differs.
"""

import argparse
import random
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx2
from recovery import PATIENCE
from safetensors.torch import load_file, save_file
from speculation_prompts import CHAT, EDITING
from split_pool import MODEL, Pool, fresh_prompt, pool, slow_link

from gpupool.hub import fetch_model

LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
DELAY = 0.1  # seconds, each way
FAR = {"editing": (EDITING, None, 3.0), "chat": (CHAT, MODEL, 2.0)}  # prompts, draft model, target
WORST = 0.95
_TALLY = re.compile(r"Drafted tokens so far: (\d+), of which accepted: (\d+)")

Body = dict[str, Any]


class Timed(NamedTuple):
    seconds: float
    texts: list[str]
    tokens: int


class Side:
    """Speculation on, or off. Each has a key of its own, so neither finds the other's prompts cached."""

    def __init__(self, stack: ExitStack, on: Pool, speculation: bool) -> None:
        headers = {"Authorization": f"Bearer {on.admin.create_key().key}"}
        self._http = stack.enter_context(
            httpx2.Client(base_url=on.url, headers=headers, timeout=PATIENCE, trust_env=False)
        )
        self._fixed = {"model": on.model, "speculation": speculation}

    def time(self, bodies: Sequence[Body]) -> Timed:
        """All at once."""
        start = time.perf_counter()
        with ThreadPoolExecutor(len(bodies)) as threads:
            texts, tokens = zip(*threads.map(self._ask, bodies), strict=True)
        return Timed(time.perf_counter() - start, list(texts), sum(tokens))

    def _ask(self, body: Body) -> tuple[str, int]:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reply = self._http.post(path, json=self._fixed | body).raise_for_status().json()
        choice = reply["choices"][0]
        if choice["finish_reason"] != "stop" and not body.get("ignore_eos"):
            sys.exit(f"error: an answer did not end by itself: {choice}")
        text = choice["message"]["content"] if "message" in choice else choice["text"]
        return text, reply["usage"]["completion_tokens"]


class Contest:
    def __init__(self, stack: ExitStack, on: Pool) -> None:
        self._pool = on
        self._sides = Side(stack, on, False), Side(stack, on, True)
        self._sides[0].time([{"prompt": fresh_prompt(8), "max_tokens": 2, "ignore_eos": True}])

    def run(self, rounds: Sequence[Sequence[Body]]) -> tuple[list[tuple[Timed, Timed]], str]:
        """Each round plain and speculated, which take turns to go first. Then the acceptance, in words."""
        before, pairs = self._tally(), []
        for index, bodies in enumerate(rounds):
            turn = (-1) ** index
            plain, speculated = [side.time(bodies) for side in self._sides[::turn]][::turn]
            if plain.texts != speculated.texts:
                sys.exit(f"error: speculation changed an answer:\n{plain.texts}\n{speculated.texts}")
            pairs.append((plain, speculated))
        drafted, accepted = (now - then for now, then in zip(self._tally(), before, strict=True))
        tokens = sum(plain.tokens for plain, _ in pairs)
        share = f"{accepted / drafted:.0%}" if drafted else "none"
        return (
            pairs,
            f"{share} of {drafted} drafted accepted, {tokens / (tokens - accepted):.2f} tokens a step",
        )

    def _tally(self) -> tuple[int, ...]:
        logs = "\n".join(worker.data.read("log") for worker in self._pool.workers.values())
        return tuple(map(int, [("0", "0"), *_TALLY.findall(logs)][-1]))


@contextmanager
def contest(model: str, draft: str | None, workers: int, delay: float = 0) -> Iterator[Contest]:
    with pool(model, draft, "debug", draft_tokens="auto", threads=2 // workers) as on, ExitStack() as stack:
        far = stack.enter_context(slow_link(on.url, delay, None)) if delay else None
        for index in range(workers):
            on.add_worker(f"w{index}", split=workers > 1, relayed=bool(delay), url=None if index else far)
        on.load(members=workers)
        yield Contest(stack, on)


def over_a_slow_link(name: str, limit: int) -> bool:
    prompts, draft, target = FAR[name]
    greedy = {"temperature": 0, "max_tokens": 256}
    with contest(LARGE, draft, 2, DELAY) as race:
        pairs, acceptance = race.run([[greedy | _asking(prompt)] for prompt in prompts[:limit]])
    plain, speculated = (sum(pair[side].seconds for pair in pairs) for side in (0, 1))
    tokens, ratios = sum(pair[0].tokens for pair in pairs), _ratios(pairs)
    print(
        f"{name}: {plain / speculated:.2f}x (target {target}; prompts {_spread(ratios)}). "
        f"{tokens} tokens in {speculated:.1f} s, plain {plain:.1f} s; {acceptance}",
        flush=True,
    )
    return plain / speculated >= target


def at_its_worst(name: str, draft: str | None, rounds: int) -> bool:
    def random_text(tokens: int) -> Body:
        return {"prompt": fresh_prompt(16), "max_tokens": tokens, "ignore_eos": True, "temperature": 0}

    def misleading() -> Body:
        """Draws among three tokens, none of which may take over: a long match is usual, and says nothing."""
        bias = dict.fromkeys(map(str, range(5000, 5003)), 100)
        draws = {"temperature": 2, "frequency_penalty": 2, "seed": random.randrange(2**32)}
        return random_text(48) | draws | {"logit_bias": bias}

    works: dict[str, Callable[[], list[Body]]] = {
        "single": lambda: [random_text(48) | {"frequency_penalty": 2}]
    }
    if draft is None:
        works = {
            "misleading matches": lambda: [misleading()],
            "8 of those at once": lambda: [misleading() | {"max_tokens": 24} for _ in range(8)],
        }
    met = True
    with contest(MODEL, draft, 1 if name == "whole" else 2) as race:
        for work, bodies in works.items():
            pairs, acceptance = race.run([bodies() for _ in range(rounds)])
            ratios = _ratios(pairs)
            met &= median(ratios) >= WORST
            total = sum(pair[0].seconds for pair in pairs) / sum(pair[1].seconds for pair in pairs)
            print(
                f"{name}, {'a wrong draft model' if draft else work}: median {median(ratios):.2f}x "
                f"(target {WORST}; in all {total:.2f}; rounds {_spread(ratios)}); {acceptance}",
                flush=True,
            )
    return met


@contextmanager
def wrong_model() -> Iterator[str]:
    """The small model with its tokens shifted by one: as slow and as confident, and next to never right."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(fetch_model(MODEL), folder, dirs_exist_ok=True)
        tensors = load_file(weights := Path(folder, "model.safetensors"))
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, weights.with_suffix(".new"))
        weights.with_suffix(".new").replace(weights)
        yield folder


def _asking(prompt: str) -> Body:
    return {"messages": [{"role": "user", "content": prompt}]}


def _ratios(pairs: Sequence[tuple[Timed, Timed]]) -> list[float]:
    return [plain.seconds / speculated.seconds for plain, speculated in pairs]


def _spread(ratios: Sequence[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [*FAR, "whole", "split"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--prompts", type=int, default=10, help="of each kind")
    parser.add_argument("--rounds", type=int, default=6, help="of each worst case")
    args = parser.parse_args()
    met = True
    for name in args.cases:
        if name in FAR:
            met &= over_a_slow_link(name, args.prompts)
        else:
            with wrong_model() as wrong:
                for draft in (None, wrong):
                    met &= at_its_worst(name, draft, args.rounds)
    sys.exit(not met)


if __name__ == "__main__":
    main()
