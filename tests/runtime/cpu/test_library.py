"""The kernels' threads: sharing, sleeping and ending."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

from gpupool.runtime.cpu.library import CpuKernels, KernelsUnavailable, load_kernels
from gpupool.runtime.cpu.linear import PackedLinear
from tests.runtime.cpu.reference import noise


def load_with_helpers(threads):
    before = set(threading.enumerate())
    kernels = load_kernels(threads)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == threads - 1
    return kernels, helpers


def test_callers_and_engines_do_not_collide(kernels):
    weight, inputs = noise(200, 64), [noise(rows, 64) for rows in (1, 5, 20, 60)]
    with closing(load_kernels(4)) as other, ThreadPoolExecutor(4) as pool:
        layers = [PackedLinear(each, weight, None) for each in (kernels, other)] * 2
        expected = [layers[0](x) for x in inputs]

        def repeat(layer, x, result):
            return all(torch.equal(layer(x), result) for _ in range(500))

        assert all(pool.map(repeat, layers, inputs, expected))


@pytest.mark.skipif(sys.platform != "linux", reason="reads a thread's state from /proc")
@pytest.mark.timeout(60)
def test_idle_threads_sleep_and_wake_for_work():
    kernels, [helper] = load_with_helpers(2)
    with closing(kernels):
        layer, thread = PackedLinear(kernels, noise(2000, 64), None), psutil.Process(helper.native_id)
        while thread.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.001)
        naps = thread.num_ctx_switches().voluntary
        layer(noise(100, 64))
        while thread.num_ctx_switches().voluntary == naps:
            time.sleep(0.001)


def test_close_ends_the_threads_and_the_caller_carries_on_alone():
    kernels, helpers = load_with_helpers(3)
    layer = PackedLinear(kernels, noise(200, 64), None)
    before = layer(noise(9, 64))
    kernels.close()
    kernels.close()
    assert not any(helper.is_alive() for helper in helpers)
    assert torch.equal(layer(noise(9, 64)), before)


@pytest.mark.timeout(60)
def test_threads_end_with_kernels_that_were_never_closed():
    kernels, helpers = load_with_helpers(3)
    del kernels
    for helper in helpers:
        helper.join()


def test_open_kernels_do_not_block_exit():
    script = "from gpupool.runtime.cpu.library import load_kernels; kernels = load_kernels(3)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_damaged_library_names_the_fix(tmp_path):
    library = tmp_path / "damaged.so"
    library.write_bytes(b"not a library")
    with pytest.raises(KernelsUnavailable, match=r"delete .*damaged\.so"):
        CpuKernels(library, 1)
