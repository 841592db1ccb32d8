"""Choosing a device, measuring it, and sending it small inputs."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from numpy.typing import ArrayLike

from gpupool.errors import ModelError
from gpupool.host.memory import available_ram
from gpupool.runtime.memory import GIB, Room
from gpupool.runtime.options import LoadOptions

CPU = torch.device("cpu")
CORES = torch.get_num_threads()  # read before any runner changes it


def pick_device(options: LoadOptions) -> torch.device:
    """torch calls a ROCm card "cuda" too."""
    if options.device is not None:
        return torch.empty(0, device=options.device).device  # "cuda" gains its index
    if torch.cuda.is_available():
        cards = torch.cuda.device_count()
        if options.device_id >= cards:
            raise ModelError(
                f"There is no card {options.device_id}. Set gpu.device_id from 0 to {cards - 1}."
            )
        return torch.device("cuda", options.device_id)
    return torch.device("mps") if torch.backends.mps.is_available() else CPU


@cache
def is_before_ampere(device: torch.device) -> bool:
    """Such a card, like the RTX 20 series, has no bfloat16, and Triton does not use its tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def card_count() -> int:
    return torch.cuda.device_count()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return min(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), available_ram())
    return available_ram()


def room_on(device: torch.device, options: LoadOptions) -> Room:
    free = free_bytes(device)
    # Kept for a step's activations, logits and sampling, and for the driver.
    workspace = min(free // 4, GIB + free // 32)
    usable = min(free - workspace, options.max_memory_bytes or free)
    if device == CPU:
        return Room(None, usable)
    # Apple's GPU shares the RAM, so there is nowhere to spill to.
    return Room(usable, 0 if device.type == "mps" else max(free_bytes(CPU) - GIB, 0))


def return_memory() -> None:
    """Give the card back what torch holds for tensors that are gone."""
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raises `torch.OutOfMemoryError` on every device, as torch itself does only on a card."""
    try:
        yield
    except MemoryError as error:
        raise torch.OutOfMemoryError from error
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error) or "MPS backend out of memory" in str(error):
            raise torch.OutOfMemoryError from error
        raise


def measure_bandwidth(device: torch.device) -> float:
    """Bytes a second, read plus written, in a copy too large for any cache. It bounds decoding's speed."""
    size = min(free_bytes(device) // 4, 2**27 if device == CPU else 2**30)
    source = torch.ones(size // 4, device=device)
    target = torch.zeros_like(source)
    seconds = []
    for _ in range(5):
        target[0].item()  # waits for the device
        start = time.perf_counter()
        for _ in range(copies := 1 if device == CPU else 8):
            target.copy_(source)
        target[0].item()
        seconds.append((time.perf_counter() - start) / copies)
    return 2 * source.nbytes / min(seconds)


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host values as a tensor on the device, without waiting for the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def compute_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """Of activations and KV pages."""
    return torch.float32 if device == CPU else stored
