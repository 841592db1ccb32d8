"""Tries torch and the kernels on this machine, as an engine would, and prints what happened as JSON.

It is a program of its own, since a broken torch or driver can crash whatever imports it.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Trial:
    torch: str  # its version
    cuda: str | None  # the version that it was built for
    rocm: str | None
    cards: tuple[str, ...]  # the names of those that it sees
    device: str  # that a model would run on
    device_error: str | None
    kernel_error: str | None


def try_torch(card: int) -> Trial:
    import torch

    from gpupool.runtime.device import pick_device
    from gpupool.runtime.options import LoadOptions

    device = torch.device("cpu")

    def use_device() -> None:
        nonlocal device
        device = pick_device(LoadOptions(device_id=card))
        (torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)).sum().item()

    def use_kernels() -> None:
        if device.type == "cpu":
            from gpupool.runtime.cpu.library import load_kernels

            load_kernels(1).close()
        elif device.type == "cuda":
            from gpupool.runtime.cuda.pointwise import silu_gate

            with torch.cuda.device(device):
                silu_gate(torch.ones(1, 64, device=device)).sum().item()

    device_error = _failure(use_device)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Trial(
        str(torch.__version__),
        torch.version.cuda,
        torch.version.hip,
        tuple(torch.cuda.get_device_name(each) for each in range(count)),
        str(device),
        device_error,
        None if device_error else _failure(use_kernels),
    )


def _failure(attempt: Callable[[], None]) -> str | None:
    try:
        attempt()
    except Exception as error:  # noqa: BLE001 (torch, Triton, its C compiler and the driver each have their own)
        return " ".join(str(error).split())[:600] or type(error).__name__
    return None


if __name__ == "__main__":
    print("\n" + json.dumps(asdict(try_torch(int(sys.argv[1])))))
