"""Loads a range of layers on the fastest path that works on its device."""

import logging
from contextlib import ExitStack
from functools import cached_property, partial

import torch

from gpupool.errors import ModelError
from gpupool.modelspec.quantization import GRIDS
from gpupool.runtime.cpu.library import CpuKernels, KernelsUnavailable, load_kernels
from gpupool.runtime.cpu.linear import PackedLinear
from gpupool.runtime.cpu.llama import CpuLlama
from gpupool.runtime.device import CPU, compute_dtype, is_before_ampere, return_memory
from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.llama_weights import LlamaReader, is_llama_shaped
from gpupool.runtime.modules import TorchMatrix
from gpupool.runtime.self_check import PAGES, check_output, check_shard
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.stock import StockShard
from gpupool.runtime.weights import ModelWeights

log = logging.getLogger(__name__)

SLOWER = "Running on torch alone, which makes answers several times slower."


class ShardedModelLoader:
    def __init__(self, weights: ModelWeights, threads: int, resources: ExitStack, tuned: bool = True) -> None:
        """The shards work until `resources` is closed."""
        self._weights = weights
        self._threads = threads
        self._resources = resources
        self._tuned = tuned

    def load(self, layers: range, device: torch.device, pages: int) -> ModelShard:
        """Reads only the tensors that this range needs."""
        weights = self._weights.in_ram() if device == CPU else self._weights
        if weights.dtype == torch.bfloat16 and is_before_ampere(device):
            log.warning(
                "This card only emulates bfloat16. If the model allows it, dtype: float16 is quicker."
            )
        shard: ModelShard
        if self._tuned and device == CPU and (kernels := self._cpu_kernels):
            if is_llama_shaped(weights):
                shard = CpuLlama(kernels, LlamaReader(weights), layers)
            else:
                shard = StockShard(weights, layers, device, matrix=partial(PackedLinear, kernels))
        elif self._tuned and device.type == "cuda" and self._card_kernels_work(layers, device):
            shard = self._on_card_kernels(layers, device)
        else:
            shard = StockShard(weights, layers, device)
        return self._with_pages(shard, pages)

    def _with_pages(self, shard: ModelShard, pages: int) -> ModelShard:
        spec, dtype = self._weights.spec, compute_dtype(self._weights.dtype, shard.device)
        shard.attach(KVCachePool(shard.layers, pages, spec.kv_heads, spec.head_dim, dtype, shard.device))
        return shard

    def _on_card_kernels(self, layers: range, device: torch.device) -> ModelShard:
        # Triton comes only with torch's Linux builds for cards.
        from gpupool.runtime.cuda.attention import TritonAttention
        from gpupool.runtime.cuda.linear import TritonMatrix
        from gpupool.runtime.cuda.llama import CudaLlama

        if is_llama_shaped(self._weights):
            return CudaLlama(LlamaReader(self._weights), layers, device, self._weights.spec.context)
        matrix = partial(TritonMatrix, device=device, dtype=self._weights.dtype)
        return StockShard(self._weights, layers, device, matrix, TritonAttention)

    def _card_kernels_work(self, layers: range, device: torch.device) -> bool:
        """Tries them on the last layer's real weights, which also compiles them before the first request."""
        try:
            check_shard(
                self._with_pages(self._on_card_kernels(layers[-1:], device), PAGES),
                self._with_pages(StockShard(self._weights, layers[-1:], device), PAGES),
                self._weights.config.hidden_size,
            )
            if layers.start == 0 and self._weights.quantization in GRIDS:
                self._check_output(device)
        except ModelError:
            raise
        except Exception as error:  # noqa: BLE001 (Triton, its C compiler and the driver each have their own)
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            log.warning("%s The tuned kernels do not work on this card (%s).", SLOWER, cause)
            return False
        finally:
            return_memory()
        return True

    def _check_output(self, device: torch.device) -> None:
        from gpupool.runtime.cuda.linear import TritonMatrix

        weights, output = self._weights, self._weights.output()
        matrix = weights.embedding() if output is None else output
        tuned, plain = (kind(matrix, None, device, weights.dtype) for kind in (TritonMatrix, TorchMatrix))
        check_output(tuned, plain, matrix.shape[1], weights.dtype, device)

    @cached_property
    def _cpu_kernels(self) -> CpuKernels | None:
        try:
            kernels = load_kernels(self._threads)
        except KernelsUnavailable as error:
            log.warning("%s %s", SLOWER, error)
            return None
        self._resources.callback(kernels.close)
        return kernels
