"""The perplexity that int8 and int4 add, beside what llama.cpp's Q8_0 and Q4_0 add.

    python benchmarks/peers.py setup
    python benchmarks/perplexity.py TEXT

Both are scored as llama-perplexity scores: on chunks of 512 tokens, each on its own, and on the second half
of each. TEXT is UTF-8, and may be gzipped. Each run of white space in it counts as one space.
"""

import argparse
import gzip
import math
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean

from peer_servers import THREADS, Layout
from peer_setup import FOLDER, MODEL
from transformers import AutoTokenizer

from gpupool.cli.terminal import tell
from gpupool.errors import GpupoolError
from gpupool.hub import fetch_model
from gpupool.modelspec.quantization import Quantization
from gpupool.runtime.load import load_runner
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.request import Request

CHUNK = 512
OUR_KINDS: list[Quantization | None] = [None, "int8", "int4"]
THEIR_KINDS = ["f16", "q8_0", "q4_0"]
# Ollama's converter does not name this model's way of splitting words, and llama.cpp would use another.
TOKENIZER = "tokenizer.ggml.pre=str:smollm,tokenizer.ggml.add_bos_token=bool:false"


def read_text(path: Path, skip: int) -> str:
    data = path.read_bytes()
    words = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig").split()
    return " ".join(words[skip:])


def ours(model: Path, chunks: list[list[int]], quantization: Quantization | None) -> float:
    start = time.perf_counter()
    options = LoadOptions(device="cpu", quantization=quantization, threads=THREADS, context=2 * CHUNK)
    with closing(load_runner(model, options)) as runner:
        tell(f"{quantization or '16 bits'}: loaded in {time.perf_counter() - start:.1f} s")
        for index, chunk in enumerate(chunks):
            runner.add(Request(index, chunk, 0, logprobs=0, score_prompt=True))
        logprobs = []
        while runner.busy:
            runner.launch()
            for progress in runner.collect():
                if progress.error:
                    raise GpupoolError(progress.error)
                logprobs += [score.logprob for score in progress.prompt_scores[CHUNK // 2 :]]
    return math.exp(-fmean(logprobs))


def theirs(layout: Layout, text: str, chunks: int, kind: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "text")).write_text(text, encoding="utf-8")
        command = [layout.program("llamacpp-tools", "llama-perplexity"), "-m", str(layout.gguf(kind))]
        sizes = f"-c {CHUNK} -b {CHUNK} --chunks {chunks} -t {THREADS} --no-escape --no-warmup"
        sizes += f" --override-kv {TOKENIZER}"
        result = subprocess.run([*command, "-f", file, *sizes.split()], capture_output=True, errors="replace")
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)):
        raise GpupoolError(f"llama-perplexity gave no estimate: {result.stderr[-300:]}")
    return float(found[1])


def run(options: argparse.Namespace) -> None:
    layout = Layout(options.dir.expanduser().resolve(), fetch_model(MODEL))
    length = options.chunks * CHUNK
    text = read_text(options.text, options.skip)[: 10 * length]
    ids = AutoTokenizer.from_pretrained(layout.model).encode(text, add_special_tokens=False, verbose=False)
    if len(ids) < length:
        raise GpupoolError(f"{options.text} gives only {len(ids)} of {length} tokens: lower --chunks")
    chunks = [ids[start : start + CHUNK] for start in range(0, length, CHUNK)]
    print("| Weights | Perplexity | Added |\n|---|---|---|")
    if options.only != "llamacpp":
        show({f"gpupool {kind or '16-bit'}": ours(layout.model, chunks, kind) for kind in OUR_KINDS})
    if options.only != "gpupool":
        show({f"llama.cpp {kind.upper()}": theirs(layout, text, len(chunks), kind) for kind in THEIR_KINDS})


def show(perplexities: dict[str, float]) -> None:
    """The first is the unquantised model's."""
    plain = next(iter(perplexities.values()))
    for name, value in perplexities.items():
        print(f"| {name} | {value:.3f} | {value / plain - 1:+.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--skip", type=int, default=2000, help="words of front matter")
    parser.add_argument("--chunks", type=int, choices=range(2, 1000), default=10, metavar="N")
    parser.add_argument("--dir", type=Path, default=FOLDER, help="of the peers")
    parser.add_argument("--only", choices=["gpupool", "llamacpp"])
    try:
        run(parser.parse_args())
    except (GpupoolError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
