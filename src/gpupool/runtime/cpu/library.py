"""Loads the kernel library, and runs programs of its kernels on a team of threads."""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path

import torch

from gpupool.runtime.cpu.arena import Arena
from gpupool.runtime.cpu.build import KernelsUnavailable, cached_library
from gpupool.runtime.cpu.structs import Batch, Stage

__all__ = ["CpuKernels", "KernelsUnavailable", "Program", "load_kernels"]

_SIGNATURES = {
    "gp_team_bytes": (c_int64, [c_int64]),
    "gp_team_init": (None, [c_void_p, c_int64, c_void_p, c_void_p, c_void_p]),
    "gp_team_serve": (None, [c_void_p, c_int64]),
    "gp_team_close": (None, [c_void_p]),
    "gp_team_run": (None, [c_void_p, c_void_p, c_void_p]),
    "gp_matrix_bytes": (c_int64, [c_void_p]),
    "gp_rounded_bytes": (c_int64, [c_void_p]),
    "gp_attention_floats": (c_int64, [c_int64, c_int64]),
}

# The library has no C library to sleep with, so it borrows the interpreter's plain locks. They need no GIL.
_allocate_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class _Team:
    """The memory and locks that the threads share. Each keeps this alive while it is in the library."""

    def __init__(self, native: ctypes.CDLL, threads: int) -> None:
        self._native = native
        self._memory = torch.zeros(native.gp_team_bytes(threads), dtype=torch.uint8, device="cpu")
        self.address = self._memory.data_ptr()
        locks = [_allocate_lock() for _ in range(threads)]
        for lock in locks:
            weakref.finalize(self, _free_lock, lock).atexit = False
        acquire, release = ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock
        native.gp_team_init(self.address, threads, (c_void_p * threads)(*locks), acquire, release)

    def serve(self, thread: int) -> None:
        self._native.gp_team_serve(self.address, thread)

    def dismiss(self) -> None:
        self._native.gp_team_close(self.address)


class CpuKernels:
    """The library with its threads. The caller of a program is one of them."""

    def __init__(self, library: Path, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"The kernels need at least one thread, not {threads}.")
        try:
            self.native = ctypes.CDLL(str(library))
        except OSError as error:
            raise KernelsUnavailable(
                f"The CPU kernels cannot be loaded ({error}): delete {library} to have it built again, "
                "or set GPUPOOL_CACHE_DIR to a folder that programs may run from."
            ) from error
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self.native, name)
            function.restype, function.argtypes = result, arguments
        self.threads = threads
        self.arena = Arena()
        self._turn = threading.Lock()
        self._team = _Team(self.native, threads)
        self._dismiss = weakref.finalize(self, self._team.dismiss)
        self._helpers = [
            threading.Thread(target=self._team.serve, args=(n,), name=f"gpupool-kernels-{n}", daemon=True)
            for n in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, program: "Program", batch: Batch) -> None:
        """Run all of a program in one native call, without the GIL."""
        with self._turn:
            self.native.gp_team_run(self._team.address, program.table, ctypes.byref(batch))

    def close(self) -> None:
        """End the threads. A program that is run afterwards has only its caller."""
        self._dismiss()
        for helper in self._helpers:
            helper.join()


class Program:
    """Stages that run in order, each on all threads."""

    def __init__(self, kernels: CpuKernels, stages: Sequence[Stage]) -> None:
        self._stages = stages  # the table holds only their addresses
        self.table = (c_void_p * (2 * len(stages) + 2))()  # pairs of kernel and arguments, then a null pair
        for index, stage in enumerate(stages):
            kernel = ctypes.c_char.in_dll(kernels.native, stage.kernel)
            self.table[2 * index] = ctypes.addressof(kernel)
            self.table[2 * index + 1] = ctypes.addressof(stage)


def load_kernels(threads: int) -> CpuKernels:
    """Compile the library if need be, and start its threads. Raises `KernelsUnavailable`."""
    return CpuKernels(cached_library(), threads)
