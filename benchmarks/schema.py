"""What a schema costs: a batch of answers under one, beside the same batch with none.

    python benchmarks/schema.py --json schema.json

It drives the native engine in this process, so that no serving cost hides that of the masks.
Run it on an idle machine.
"""

import argparse
import json
import queue
import secrets
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from paired import report_pairs

from gpupool.engines import LLMEngine
from gpupool.errors import GpupoolError
from gpupool.protocol.events import Event, Failed, Output
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.85
TOPICS = ["ships", "rivers", "bridges", "trains", "forests", "islands", "castles", "markets"]


def make_schema() -> str:
    """Long enough that no answer ends before its cap. A new title each time keeps it from being cached."""
    fields = {
        "name": {"type": "string"},
        "year": {"type": "integer", "minimum": 1000, "maximum": 2100},
        "size": {"enum": ["small", "medium", "large"]},
        "about": {"type": "string", "maxLength": 80},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    }
    item = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return json.dumps({"title": secrets.token_hex(), "type": "array", "items": item, "minItems": 100})


def speed(engine: LLMEngine, streams: int, tokens: int, *, bound: bool) -> float:
    """Output tokens a second, with prefill and each request's compiling included."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def sink(batch: Sequence[Event]) -> None:
        for event in batch:
            events.put(event)

    start = time.perf_counter()
    for index in range(streams):
        message = Message("user", f"List {index + 10} famous {TOPICS[index % len(TOPICS)]} as JSON.")
        task = GenerateTask(
            secrets.token_hex(),
            MODEL,
            (ChatPrompt((message,)),),
            Sampling(max_tokens=tokens, temperature=0, ignore_eos=True),
            cache_salt=secrets.token_hex(),
            schema=make_schema() if bound else None,
        )
        engine.submit(task, sink)
    generated = 0
    while generated < streams * tokens:
        body = events.get().body
        if isinstance(body, Failed):
            raise GpupoolError(body.message)
        if isinstance(body, Output):
            generated += sum(len(delta.tokens) for delta in body.deltas)
    return generated / (time.perf_counter() - start)


def measure(model: str, pairs: int, streams: int, tokens: int) -> dict[str, list[float]]:
    """The two take turns at going first, so that drift favours neither."""
    engine = LLMEngine({"model_id": model, "draft_tokens": 0})
    engine.load_model()
    speeds: dict[str, list[float]] = {"free": [], "schema": []}
    try:
        speed(engine, streams, 4, bound=True)
        for pair in range(pairs):
            for name in sorted(speeds, reverse=pair % 2 == 1):
                speeds[name].append(speed(engine, streams, tokens, bound=name == "schema"))
    finally:
        engine.unload_model()
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--pairs", type=int, default=5, help="of rounds")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--json", type=Path, help="where to write every round")
    args = parser.parse_args()
    if min(args.pairs, args.streams, args.tokens) < 1:
        parser.error("--pairs, --streams and --tokens must be 1 or more")
    try:
        speeds = measure(args.model, args.pairs, args.streams, args.tokens)
    except GpupoolError as error:
        sys.exit(f"error: {error}")
    work = f"{args.streams} at once, {args.tokens} out"
    report_pairs(args.model, work, speeds, "schema", "free", TARGET, args.json)


if __name__ == "__main__":
    main()
