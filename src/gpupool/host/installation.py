"""Where this gpupool's files are, and how a package is added beside it."""

import sys
from pathlib import Path

from gpupool.errors import GpupoolError
from gpupool.host.shell import command_line

PACKAGE = Path(__file__).parents[1]
# Files of the repository's root that a wheel carries too, in this folder of its metadata.
SHIPPED = ("constraints.txt", "install.sh", "install.ps1")
SHIPPED_FOLDER = "extra_metadata"
UV = (sys.executable, "-m", "uv")


def checkout() -> Path | None:
    """The clone that this runs from, if it does."""
    root = PACKAGE.parents[1]
    return root if PACKAGE.parent.name == "src" and (root / "pyproject.toml").exists() else None


def shipped(name: str) -> str:
    from importlib import metadata  # slow to import, and `--help` does not need it

    if (root := checkout()) and (root / name).exists():
        return (root / name).read_text(encoding="utf-8")
    if text := metadata.distribution("gpupool").read_text(f"{SHIPPED_FOLDER}/{name}"):
        return text
    raise GpupoolError(f"This copy of gpupool lacks its {name}. Install it again")


def pip_install(*arguments: str) -> list[str]:
    """The command that installs into this environment, which may have no pip."""
    return [*UV, "pip", "install", *arguments, "--python", sys.executable]


def install_advice(*arguments: str) -> str:
    return f"run `{command_line(pip_install(*arguments))}`"


def extra_advice(extra: str) -> str:
    """No index has gpupool, so an extra comes the way that gpupool itself did."""
    if Path(sys.prefix, "uv-receipt.toml").exists():
        return f"run the installer or the invite's line again with GPUPOOL_EXTRAS=all, for gpupool[{extra}]"
    return f"add gpupool[{extra}]: in a clone, {install_advice(f'.[{extra}]')}"
