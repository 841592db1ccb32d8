"""How fast this machine would run a model, measured before it has one."""

import time
from array import array
from collections.abc import Callable
from contextlib import closing

import torch

from gpupool.runtime.cpu.library import KernelsUnavailable, load_kernels
from gpupool.runtime.cpu.llama import CpuLlama
from gpupool.runtime.device import CORES, CPU, measure_bandwidth, pick_device
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.llama import LlamaLayer, LlamaShape
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.pages import pages_for
from gpupool.runtime.step import Span, Step

_HIDDEN, _INTERMEDIATE, _HEADS, _KV_HEADS, _HEAD_DIM = 1024, 2816, 16, 4, 64
_LAYER_WEIGHTS = _HIDDEN * (2 * (_HEADS + _KV_HEADS) * _HEAD_DIM + 3 * _INTERMEDIATE)
_LAYERS = 10  # 225 MB: too much for most processors' caches
_ROWS = 128
_SHORT, _LONG = 128, 1024  # tokens before a timed step: in an answer, and half way through a long prompt
_PEAK_SHARE = 0.65  # of a bare copy's or product's speed, which a whole model is taken to reach


def measure_pace(device_id: int = 0, threads: int | None = None) -> tuple[float, float]:
    """The bytes of weights read each second while decoding, and the flops of a prefill."""
    device = pick_device(LoadOptions(device_id=device_id))
    if device == CPU:
        try:
            return _on_cpu_kernels(threads or CORES)
        except KernelsUnavailable:  # loading a model says so
            pass
    size, dtype = (1024, torch.float32) if device == CPU else (4096, torch.float16)
    square = torch.ones(size, size, dtype=dtype, device=device)
    seconds = _quickest(lambda: (square @ square)[0, 0].item(), 4)
    return _PEAK_SHARE * measure_bandwidth(device), _PEAK_SHARE * 2 * size**3 / seconds


def _on_cpu_kernels(threads: int) -> tuple[float, float]:
    with closing(load_kernels(threads)) as kernels:
        weights = _Filler()

        def seconds(layers: int, before: int, rows: int, tries: int) -> float:
            shard, pages = CpuLlama(kernels, weights, range(1, 1 + layers)), pages_for(before + rows)
            shard.attach(pool := KVCachePool(shard.layers, pages, _KV_HEADS, _HEAD_DIM, torch.float32, CPU))
            for layer in shard.layers:
                pool[layer].zero_()
            step = Step([Span(before, rows, array("i", range(pages)))], [])
            return _quickest(lambda: shard.forward(step, torch.ones(rows, _HIDDEN)), tries) / layers

        work = _ROWS * (2 * _LAYER_WEIGHTS + 4 * _HIDDEN * (_LONG + _ROWS / 2))  # as the planner counts it
        return 2 * _LAYER_WEIGHTS / seconds(_LAYERS, _SHORT, 1, 6), work / seconds(1, _LONG, _ROWS, 3)


def _quickest(work: Callable[[], object], tries: int) -> float:
    seconds = []
    for _ in range(tries):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


class _Filler:
    """Weights in a small Llama's shape. Their values do not change the time."""

    shape = LlamaShape(
        _HIDDEN, _INTERMEDIATE, _HEADS, _KV_HEADS, _HEAD_DIM, 1e-5, torch.ones(_HEAD_DIM // 2), 1
    )

    def __init__(self) -> None:
        self._values = torch.full((_INTERMEDIATE * _HIDDEN,), 1e-3, dtype=torch.bfloat16)

    def layer(self, index: int) -> LlamaLayer[torch.Tensor]:
        return LlamaLayer(
            attention_norm=self.final_norm(),
            qkv=self._matrix((_HEADS + 2 * _KV_HEADS) * _HEAD_DIM, _HIDDEN),
            qkv_bias=None,
            query_norm=None,
            key_norm=None,
            window=None,
            out=self._matrix(_HIDDEN, _HEADS * _HEAD_DIM),
            mlp_norm=self.final_norm(),
            gate=self._matrix(_INTERMEDIATE, _HIDDEN),
            up=self._matrix(_INTERMEDIATE, _HIDDEN),
            down=self._matrix(_HIDDEN, _INTERMEDIATE),
        )

    def embedding(self) -> torch.Tensor:
        return self._matrix(1, _HIDDEN)

    def final_norm(self) -> torch.Tensor:
        return torch.ones(_HIDDEN)

    def output(self) -> None:
        return None

    def _matrix(self, outputs: int, inputs: int) -> torch.Tensor:
        return self._values[: outputs * inputs].view(outputs, inputs)
