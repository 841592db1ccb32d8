"""What this machine offers a model. Importing it imports torch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from gpupool.runtime.device import free_bytes, measure_bandwidth, pick_device
from gpupool.runtime.options import LoadOptions

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    device: str
    accelerated: bool
    memory_bytes: int  # free for a model, within the owner's cap
    bandwidth: float  # bytes a second, measured. It bounds the speed of decoding


def survey(device_id: int = 0, max_memory_gb: float | None = None) -> Hardware:
    device = pick_device(LoadOptions(device_id=device_id))
    free = free_bytes(device)
    cap = gigabytes(max_memory_gb)
    memory = free if cap is None else min(free, cap)
    return Hardware(str(device), device.type != "cpu", memory, measure_bandwidth(device))


def on_passing_thread(load: Callable[[], T]) -> T:
    """Each thread that uses torch keeps a team of OpenMP threads until it ends.

    With more of those than cores, GNU's OpenMP lets them sleep between operations, which slows the model.
    """
    with ThreadPoolExecutor(1, "load") as thread:
        return thread.submit(load).result()


def gigabytes(size: float | None) -> int | None:
    """A size from the settings, in bytes. Their GB is the one that cards are sold by."""
    return None if size is None else int(size * 2**30)
