"""Check that an engine on a CPU holds its weights once.

Beyond a process with only the tokenizer and a meta-device model, an engine that has served requests may
hold 1.2 times its weights, plus the KV pages that it has touched. The exit status is 1 if it holds more.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

import psutil

from gpupool.client.prompts import random_words
from gpupool.errors import GpupoolError
from gpupool.hub import fetch_model
from gpupool.hub.selection import Wanted, list_folder

ALLOWANCE = 1.2
REQUESTS, PROMPT_WORDS, ANSWER_TOKENS = 16, 95, 64
T = TypeVar("T")


def baseline(folder: Path) -> tuple[int, int]:
    """Resident bytes with no weights, and the bytes of one token's keys and values in float32."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer(random_words(PROMPT_WORDS))
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    values = 2 * model.config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * head_dim
    return psutil.Process().memory_info().rss, values * 4


def serving(folder: Path) -> tuple[int, int, str]:
    """Resident bytes after a batch of requests, the tokens in the pages that it touched, and the kernels."""
    from gpupool.engines import GenerationConfig, create_llm_engine
    from gpupool.runtime.step import PAGE_SIZE

    engine = create_llm_engine({"model_id": str(folder), "threads": 2})
    engine.load_model()
    if engine.device != "cpu":
        raise GpupoolError(f"This measures RAM, and the engine chose {engine.device}: hide that device")
    chats = [[{"role": "user", "content": random_words(PROMPT_WORDS)}] for _ in range(REQUESTS)]
    asyncio.run(engine.batch_generate(chats, GenerationConfig(max_tokens=ANSWER_TOKENS)))
    resident, kernels = psutil.Process().memory_info().rss, engine.describe().kernels
    pages = engine.get_status()["pages_touched"]
    engine.unload_model()
    return resident, pages * PAGE_SIZE, kernels


def in_new_process(measure: Callable[[Path], T], folder: Path) -> T:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(measure, folder).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--json", action="store_true", help="print JSON, in bytes")
    args = parser.parse_args()
    try:
        folder = fetch_model(args.model)
        bare, token_bytes = in_new_process(baseline, folder)
        resident, tokens, kernels = in_new_process(serving, folder)
    except GpupoolError as error:
        sys.exit(f"error: {error}")
    listing = list_folder(folder)
    weights = sum(listing[file] for file in Wanted(args.model).weights(listing, folder.joinpath))
    sizes = {"engine": resident, "baseline": bare, "kv_pages": tokens * token_bytes, "weights": weights}
    ratio = (resident - bare - sizes["kv_pages"]) / weights
    if args.json:
        print(json.dumps({"model": args.model, "kernels": kernels, **sizes, "ratio": ratio}, indent=2))
    else:
        print(f"{args.model}, {kernels} kernels, after {REQUESTS} requests at once")
        for name, size in sizes.items():
            print(f"{name:<10}{size / 2**20:8.1f} MiB")
        print(f"(engine - baseline - kv_pages) / weights = {ratio:.3f}, and may be {ALLOWANCE}")
    sys.exit(ratio > ALLOWANCE)


if __name__ == "__main__":
    main()
