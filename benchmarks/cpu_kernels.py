"""Times steps of the CPU kernels on a model of SmolLM2-135M's shape, beside the memory's own speed.

Run `python benchmarks/cpu_kernels.py`. The weights are random, so nothing is downloaded.
"""

import argparse
import os
import statistics
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from gpupool.modelspec.quantization import GRIDS, OUTPUT_GRID, Grid
from gpupool.runtime.cpu.library import load_kernels
from gpupool.runtime.cpu.llama import CpuLlama
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.llama import LlamaLayer, LlamaShape
from gpupool.runtime.quantize import quantize
from gpupool.runtime.quantized import Weight
from gpupool.runtime.step import PAGE_SIZE, Span, Step

LAYERS, VOCABULARY, PAGES = range(30), 49152, 512
SHAPE = LlamaShape(576, 1536, 9, 3, 64, 1e-5, 100000 ** -(torch.arange(0, 64, 2) / 64), 1.0)
QKV = (SHAPE.heads + 2 * SHAPE.kv_heads) * SHAPE.head_dim
LAYER_WEIGHTS = len(LAYERS) * SHAPE.hidden * (QKV + SHAPE.hidden + 3 * SHAPE.intermediate)
OUTPUT_WEIGHTS = VOCABULARY * SHAPE.hidden


class Case(NamedTuple):
    name: str
    sequences: int
    cached: int  # tokens that each sequence already has
    new: int
    shared: int = 0  # how many of the cached tokens lie in pages that all sequences share

    def step(self) -> Step:
        common, own = self.shared // PAGE_SIZE, (self.cached + self.new - self.shared) // PAGE_SIZE + 1
        tables = (
            array("i", [*range(common), *range(common + n * own, common + (n + 1) * own)])
            for n in range(self.sequences)
        )
        spans = [Span(self.cached, self.new, pages, outputs=1) for pages in tables]
        return Step(spans, list(range(self.sequences * self.new)))

    def operations(self) -> float:
        seen = self.cached + (self.new + 1) / 2
        attention = 2 * len(LAYERS) * SHAPE.heads * SHAPE.head_dim * seen
        return 2 * self.sequences * (self.new * (LAYER_WEIGHTS + attention) + OUTPUT_WEIGHTS)


CASES = [
    Case("decode 1 row", 1, 190, 1),
    Case("decode 4 rows", 4, 190, 1),
    Case("decode 16 rows", 16, 160, 1),
    Case("decode 16 rows, shared 800", 16, 830, 1, shared=800),
    Case("decode 1 row at 8,000", 1, 8000, 1),
    Case("prefill 125 rows", 1, 0, 125),
    Case("prefill 512 rows", 1, 0, 512),
    Case("prefill 128 rows at 8,000", 1, 8000, 128),
]


@dataclass
class RandomWeights:
    dtype: torch.dtype
    grid: Grid | None = None
    shape: LlamaShape = SHAPE

    def _matrix(self, outputs: int, inputs: int, grid: Grid | None = None) -> Weight:
        matrix = torch.empty(outputs, inputs).uniform_(-0.05, 0.05).to(self.dtype)
        return quantize(matrix, grid or self.grid, matrix.device) if self.grid else matrix

    def layer(self, index: int) -> LlamaLayer[Weight]:
        hidden, intermediate = SHAPE.hidden, SHAPE.intermediate
        return LlamaLayer(
            attention_norm=torch.ones(hidden),
            qkv=self._matrix(QKV, hidden),
            qkv_bias=None,
            query_norm=None,
            key_norm=None,
            window=None,
            out=self._matrix(hidden, hidden),
            mlp_norm=torch.ones(hidden),
            gate=self._matrix(intermediate, hidden),
            up=self._matrix(intermediate, hidden),
            down=self._matrix(hidden, intermediate),
        )

    def embedding(self) -> Weight:
        return self._matrix(VOCABULARY, SHAPE.hidden, OUTPUT_GRID)

    def final_norm(self) -> torch.Tensor:
        return torch.ones(SHAPE.hidden)

    def output(self) -> None:
        return None


def timings(work: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    while sum(times) < seconds or len(times) < 3:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times


def read_time(size: int, threads: int, seconds: float) -> float:
    """The least time in which numpy read `size` bytes."""
    parts = np.array_split(np.ones(size // 4, dtype=np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return min(timings(lambda: list(pool.map(np.max, parts)), seconds))


def run_case(shard: CpuLlama, case: Case) -> None:
    step = case.step()
    shard.logits(shard.forward(step)[step.output_rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--quantization", choices=GRIDS)
    parser.add_argument("--seconds", type=float, default=3, help="to spend on each case")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    torch.set_num_threads(1)

    size = (LAYER_WEIGHTS + OUTPUT_WEIGHTS) * dtype.itemsize
    floor = read_time(size, options.threads, options.seconds)
    print(f"{size / 1e6:.0f} MB of weights as {options.dtype}, {options.threads} threads")
    print(f"Reading as much with numpy: {floor * 1e3:.1f} ms, {size / floor / 1e9:.1f} GB/s\n")

    with closing(load_kernels(options.threads)) as kernels:
        shard = CpuLlama(kernels, RandomWeights(dtype, GRIDS.get(options.quantization)), LAYERS)
        pool = KVCachePool(LAYERS, PAGES, SHAPE.kv_heads, SHAPE.head_dim, torch.float32, shard.device)
        for layer in LAYERS:
            pool[layer].uniform_(-1, 1)
        shard.attach(pool)
        print(f"{'step, with logits':28}{'best ms':>10}{'median ms':>11}{'best GFLOP/s':>14}")
        for case in CASES:
            if options.only in case.name:
                times = timings(partial(run_case, shard, case), options.seconds)
                best, median = min(times) * 1e3, statistics.median(times) * 1e3
                print(f"{case.name:28}{best:10.1f}{median:11.1f}{case.operations() / best / 1e6:14.0f}")


if __name__ == "__main__":
    main()
