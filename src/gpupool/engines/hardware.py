"""What this machine offers a model. Importing it imports torch."""

from dataclasses import dataclass

from gpupool.runtime.device import free_bytes, measure_bandwidth, pick_device
from gpupool.runtime.options import LoadOptions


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


def gigabytes(size: float | None) -> int | None:
    """A size from the settings, in bytes. Their GB is the one that cards are sold by."""
    return None if size is None else int(size * 2**30)
