"""What a worker tells the pool about its machine."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import psutil

from gpupool.protocol.frames import Hardware
from gpupool.worker.cards import Card


def describe_hardware(cards: Sequence[Card]) -> Hardware:
    return Hardware(
        system=f"{platform.system()} {platform.machine()}",
        processor=_processor(),
        cores=psutil.cpu_count(logical=False) or psutil.cpu_count() or 1,
        ram_bytes=psutil.virtual_memory().total,
        cards=tuple((card.name, card.memory_bytes) for card in cards),
    )


def _processor() -> str:
    table = Path("/proc/cpuinfo")  # on Linux, `platform` knows only the architecture
    if table.exists() and (match := re.search(r"^model name\s*: (.+)", table.read_text(), re.MULTILINE)):
        return match[1]
    return platform.processor() or platform.machine()
