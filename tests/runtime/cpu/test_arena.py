"""The memory that packed weights take."""

import subprocess
import sys

import pytest

from gpupool.runtime.cpu.arena import Arena

# In a process of its own, where no earlier test has left room on the heap.
MEASURE = """
import psutil, torch
from benchmarks import cpu_kernels as model
from gpupool.runtime.cpu.library import load_kernels
from gpupool.runtime.cpu.llama import CpuLlama
from gpupool.runtime.kv_pool import KVCachePool

kernels = load_kernels(2)
pool = KVCachePool(model.LAYERS, 33, 3, 64, torch.float32, torch.device("cpu"))
for layer in model.LAYERS:
    pool[layer].zero_()
before = psutil.Process().memory_info().rss
shard = CpuLlama(kernels, model.RandomWeights(torch.bfloat16), model.LAYERS)
shard.attach(pool)
model.run_case(shard, model.Case("prefill", 1, 0, 512))
print((psutil.Process().memory_info().rss - before) / (2 * (model.LAYER_WEIGHTS + model.OUTPUT_WEIGHTS)))
"""


def test_pieces_are_aligned_and_apart():
    arena, sizes = Arena(), [1, 65, 0, *[(15 << 20) + 3] * 5, 70 << 20, 7]
    pieces = [arena.take(size) for size in sizes]
    assert [len(piece) for piece in pieces] == sizes
    end = 0
    for start, size in sorted((piece.data_ptr(), len(piece)) for piece in pieces if len(piece)):
        assert start % 64 == 0
        assert start >= end
        end = start + size


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count resident memory differently")
def test_weights_are_in_memory_once(pytestconfig):
    ratio = subprocess.check_output([sys.executable, "-c", MEASURE], cwd=pytestconfig.rootpath)
    assert 0.95 < float(ratio) <= 1.2
