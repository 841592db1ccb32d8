"""What this machine offers another server: its program, and cards. Finding out imports no torch."""

import os
import shutil
import sysconfig
from pathlib import Path

import psutil
import pynvml

_VISIBLE = "CUDA_VISIBLE_DEVICES"  # ROCm obeys it too


def find_program(name: str, executable: str | None = None) -> Path | None:
    """`executable` is the program, or its environment's folder or Python."""
    named = os.path.expanduser(executable or name)  # noqa: PTH111 (Path's raises for an unknown ~user)
    path = Path(named)
    if executable and path.is_dir():
        found = shutil.which(name, path=os.pathsep.join(str(path / each) for each in ("bin", "Scripts", "")))
    elif path.name.startswith("python"):
        found = shutil.which(name, path=Path(shutil.which(named) or named).parent)
    else:
        folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
        found = shutil.which(named, path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def releases(program: Path) -> list[str]:
    """The installed releases of a Python program's package, by the names of their records."""
    records = program.resolve().parents[1].glob(f"lib/python*/*-packages/{program.name}[-_]*.dist-info")
    return [record.stem for record in records]


def visible_cards(first: int, count: int) -> dict[str, str]:
    """The variables that show a program only these cards, out of those that we see."""
    ours = os.environ.get(_VISIBLE)
    names = list(map(str, range(first + count))) if ours is None else ours.split(",")
    return {_VISIBLE: ",".join(names[first : first + count]), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def card_bytes(card: int = 0) -> int | None:
    """The memory of a card. None if there is none of NVIDIA's, nor of AMD's under ROCm."""
    if not (name := visible_cards(card, 1)[_VISIBLE].strip()):
        return None
    try:
        pynvml.nvmlInit()
        find = pynvml.nvmlDeviceGetHandleByIndex if name.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID
        return int(pynvml.nvmlDeviceGetMemoryInfo(find(int(name) if name.isdecimal() else name)).total)
    except pynvml.NVMLError:
        if not Path("/dev/kfd").exists():
            return None
        # These have other numbers than ROCm's. A cap taken as a share of the largest holds on each.
        sizes = Path("/sys/class/drm").glob("card*/device/mem_info_vram_total")
        return max((int(size.read_text()) for size in sizes), default=None)


def ram_bytes() -> int:
    return psutil.virtual_memory().total
