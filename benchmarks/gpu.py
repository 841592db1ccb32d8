"""Checks and times the CUDA path with random weights in Qwen2.5-7B's shape, beside `transformers.generate`.

It needs only torch, transformers and Triton: PYTHONPATH=src python benchmarks/gpu.py
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers

from gpupool.runtime.device import measure_bandwidth, return_memory
from gpupool.runtime.load import load_runner
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.request import Progress, Request, SamplingParams
from gpupool.runtime.runner import Runner

CARD = torch.device("cuda", 0)
SHAPE: dict[str, Any] = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
}
GREEDY = SamplingParams()
SAMPLED = SamplingParams(temperature=0.7, top_p=0.9)
CHECKED_TOKENS = 64
KV_BYTES = 10**8  # for each layer
SINGLE = "single step, 125 tokens in"
BATCH = "step of 64 streams, 512 tokens in"
PATHS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "bfloat16 without Triton": {"tuned": False},
    "int4 without Triton": {"quantization": "int4", "tuned": False},
}
request_ids = itertools.count()


def random_prompt(length: int) -> list[int]:
    return torch.randint(SHAPE["vocab_size"], (length,)).tolist()


def steps(runner: Runner, requests: list[Request]) -> list[tuple[float, list[Progress]]]:
    """Each step's seconds and progress, with scheduling and sampling counted."""
    for request in requests:
        runner.add(request)
    timed = []
    while runner.busy:
        start = time.perf_counter()
        runner.launch()
        progress = runner.collect()
        timed.append((time.perf_counter() - start, progress))
    return timed


def decode_ms(
    runner: Runner, streams: int, length: int, sampling: SamplingParams = GREEDY, tokens: int = 96
) -> float:
    """The median of the steps that give every stream a token."""
    requests = [Request(next(request_ids), random_prompt(length), tokens, sampling) for _ in range(streams)]
    full = [seconds for seconds, progress in steps(runner, requests) if len(progress) == streams]
    return 1000 * statistics.median(full[1:])


def prefill_ms(runner: Runner, length: int) -> float:
    runs = (steps(runner, [Request(next(request_ids), random_prompt(length), 1)]) for _ in range(3))
    return 1000 * statistics.median(sum(seconds for seconds, _ in run) for run in runs)


def generate_ms(model: Any, streams: int, length: int) -> tuple[float, float]:
    """transformers' time to the first token, and for each later step."""
    ids = torch.tensor([random_prompt(length) for _ in range(streams)], device=CARD)

    def timed(tokens: int) -> float:
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=tokens).cpu()
        return 1000 * (time.perf_counter() - start)

    timed(33)  # attention's libraries plan anew for each length that they have not seen
    first = statistics.median(timed(1) for _ in range(3))
    return first, (timed(33) - first) / 32


def scored_answer(runner: Runner, prompt: list[int]) -> list[Progress]:
    run = steps(runner, [Request(next(request_ids), prompt, CHECKED_TOKENS, logprobs=0)])
    return [item for _, items in run for item in items]


@torch.inference_mode()
def logprob_errors(prompt: list[int], progress: list[Progress], model: Any) -> dict[str, float]:
    """Mean distance from float32 of an answer's log probabilities: ours, and transformers' in bfloat16."""
    ids = torch.tensor([prompt + [item.tokens[0] for item in progress]], device=CARD)

    def scored() -> torch.Tensor:
        logits: torch.Tensor = model(ids).logits[0, len(prompt) - 1 : -1].float()
        return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()

    theirs = scored()
    # A layer at a time, so that the card need not hold the model in float32.
    base, hooks = model.model, []
    for part in (base.embed_tokens, *base.layers, base.norm, model.lm_head):
        hooks.append(part.register_forward_pre_hook(lambda module, _: module.float() and None))
        hooks.append(part.register_forward_hook(lambda module, *_: module.bfloat16() and None))
    exact = scored()
    for hook in hooks:
        hook.remove()
    ours = torch.tensor([item.scores[0].logprob for item in progress])
    return {"ours": float((ours - exact).abs().mean()), "transformers": float((theirs - exact).abs().mean())}


def time_runner(runner: Runner) -> dict[str, float]:
    decode_ms(runner, 2, 64, SAMPLED)
    return {
        SINGLE: decode_ms(runner, 1, 125),
        "single step, sampled with top_p": decode_ms(runner, 1, 125, SAMPLED),
        "single step, 16,000 tokens in": decode_ms(runner, 1, 16000),
        BATCH: decode_ms(runner, 64, 512),
        "step of 64, sampled with top_p": decode_ms(runner, 64, 512, SAMPLED),
        "first token, 125 tokens in": prefill_ms(runner, 125),
        "first token, 4,000 tokens in": prefill_ms(runner, 4000),
    }


def time_generate(model: Any) -> dict[str, float]:
    first, single = generate_ms(model, 1, 125)
    return {
        SINGLE: single,
        BATCH: generate_ms(model, 64, 512)[1],
        "first token, 125 tokens in": first,
        "first token, 4,000 tokens in": generate_ms(model, 1, 4000)[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28, help="fewer for a card under 24 GB: 0.6 GB each")
    layers = parser.parse_args().layers
    if not torch.cuda.is_available():
        sys.exit("torch finds no card here. Run this on a machine with one, and a CUDA build of torch.")
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    bandwidth = measure_bandwidth(CARD)
    with CARD:
        config = transformers.Qwen2Config(num_hidden_layers=layers, **SHAPE)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # A step reads every weight but the embedding's.
    step_bytes = sum(weight.nbytes for name, weight in model.named_parameters() if "embed_tokens" not in name)
    times = {"transformers.generate": time_generate(model)}
    print(f"{bandwidth / 1e9:.0f} GB/s", times, file=sys.stderr)
    sizes, prompt = {}, random_prompt(300)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model.cpu()  # a gaming card holds one copy
        for name, changes in PATHS.items():
            return_memory()
            before, start = torch.cuda.memory_allocated(), time.perf_counter()
            options = LoadOptions(kv_cache_bytes=layers * KV_BYTES, cpu_offload=False, **changes)
            with closing(load_runner(Path(folder), options)) as runner:
                held = torch.cuda.memory_allocated() - before - layers * KV_BYTES
                sizes[name] = {"load, s": time.perf_counter() - start, "GB besides the KV pool": held / 1e9}
                if options.tuned and runner.info.kernels != "tuned":
                    sys.exit(f"The kernels failed their self-check for {name}.")
                if not changes:
                    answer = scored_answer(runner, prompt)
                times[name] = (
                    time_runner(runner) if options.tuned else {SINGLE: decode_ms(runner, 1, 125, tokens=16)}
                )
                print(name, times[name], file=sys.stderr)

    errors = logprob_errors(prompt, answer, model.to(CARD))
    ours = times["bfloat16"]
    single = ours[SINGLE]
    report = {
        "card": torch.cuda.get_device_name(CARD),
        "versions": {name: sys.modules[name].__version__ for name in ("torch", "transformers", "triton")},
        "bandwidth, GB/s": bandwidth / 1e9,
        "loading": sizes,
        "log probability error": errors,
        "milliseconds": times,
        "single: share of the bandwidth ceiling (target 0.7)": step_bytes / bandwidth * 1000 / single,
        "64 streams: times a single step (target 2)": ours[BATCH] / single,
    }
    print(
        json.dumps(json.loads(json.dumps(report), parse_float=lambda text: round(float(text), 3)), indent=2)
    )
    if not errors["ours"] < 1.5 * errors["transformers"]:
        sys.exit("The tuned path is further from float32 than rounding explains.")


if __name__ == "__main__":
    main()
