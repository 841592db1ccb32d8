"""NVIDIA's cards, as their driver reports them. Asking takes none of their memory."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pynvml

from gpupool.errors import GpupoolError

_WINDOW = 2.0  # seconds of each process's samples to look at


class CardError(GpupoolError):
    """The driver is missing, or does not answer the question."""


class Card(NamedTuple):
    handle: Any
    name: str
    memory_bytes: int


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise CardError(f"NVIDIA's driver says: {error}") from None


def find_cards(lent: Collection[int] | None) -> list[Card]:
    """Those with these numbers, or all. They count as in an engine, which orders them by bus too."""
    with _asking():
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(each) for each in range(pynvml.nvmlDeviceGetCount())]
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            handles = [
                handle
                for word in filter(None, map(str.strip, visible.split(",")))
                for index, handle in enumerate(handles)
                if word == str(index) or pynvml.nvmlDeviceGetUUID(handle).startswith(word)
            ]
        return [
            Card(handle, pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).total)
            for number, handle in enumerate(handles)
            if lent is None or number in lent
        ]


def newest_cuda() -> tuple[int, int]:
    """The newest version of CUDA that the driver can run."""
    with _asking():
        pynvml.nvmlInit()
        major, rest = divmod(int(pynvml.nvmlSystemGetCudaDriverVersion()), 1000)
    return major, rest // 10


def total_use(cards: Collection[Card]) -> float:
    """The share of the last moment for which the busiest card worked, for anyone."""
    with _asking():
        return float(max(pynvml.nvmlDeviceGetUtilizationRates(card.handle).gpu for card in cards) / 100)


def use_by_others(cards: Collection[Card], ours: Collection[int]) -> float | None:
    """The same, for all but our processes. None if the driver lists none of those.

    In a container it may know them by other ids, and our own work would pass for a stranger's.
    """
    with _asking():
        listed = (pynvml.nvmlDeviceGetComputeRunningProcesses(card.handle) for card in cards)
        if not any(process.pid in ours for processes in listed for process in processes):
            return None
        return max(sum(use for pid, use in use_by_process(card).items() if pid not in ours) for card in cards)


def use_by_process(card: Card) -> dict[int, float]:
    with _asking():
        try:
            since = int((time.time() - _WINDOW) * 1e6)
            samples = pynvml.nvmlDeviceGetProcessUtilization(card.handle, since)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                raise
            return {}  # nothing ran
    return {each.pid: each.smUtil / 100 for each in sorted(samples, key=lambda each: each.timeStamp)}
