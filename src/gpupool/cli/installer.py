"""What `install.sh` and `install.ps1` share: choosing what to install, and having uv install it.

They run it before any dependency is there, so it imports only the standard library.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from gpupool.cli.terminal import tell
from gpupool.errors import GpupoolError
from gpupool.host.installation import shipped
from gpupool.runtime.cpu.build import KernelsUnavailable, cached_library

ENGINE_EXTRAS = ("worker", "vision", "image", "whisper", "embedding")
_NO_TORCH_INDEX = (
    "PyTorch's own index gave no build for this machine, so the package index's is taken. "
    "`gpupool doctor` will say whether it sees your card."
)


def install(uv: str, source: str) -> Path:
    """As a tool of uv's, in an environment of its own. Gives the program."""
    extras = _named_extras() if os.environ.get("GPUPOOL_EXTRAS") else _default_extras(uv)
    python = vars(sys)["_base_executable"]  # this one's own environment is about to be deleted
    flags = ["--quiet"] * (not sys.stderr.isatty()) + ["--python", python]
    with tempfile.TemporaryDirectory() as folder:
        (pins := Path(folder, "constraints.txt")).write_text(shipped("constraints.txt"), encoding="utf-8")
        flags += ["--constraints", pins.as_uri()]  # uv would split a path at its spaces
        if {*extras} & {*ENGINE_EXTRAS, "all"}:
            flags += torch_flags([uv], sys.executable, pins)
            flags += [] if _builds_kernels() else ["--with", "ziglang"]
        tell(f"Installing gpupool{requested(extras)} ...")
        requirement = f"gpupool{requested(extras)} @ {_url(source)}"
        run_uv([uv, "tool", "install", "--force", "--reinstall-package", "gpupool", *flags, requirement])

    programs = Path(_ask([uv, "tool", "dir", "--bin"]).stdout.strip())
    program = programs / ("gpupool.exe" if sys.platform == "win32" else "gpupool")
    tell(f"Installed {program}")
    if programs.resolve() not in (Path(each).resolve() for each in os.get_exec_path()):
        added = not os.environ.get("UV_NO_MODIFY_PATH") and not _ask([uv, "tool", "update-shell"]).returncode
        tell("New terminals will know it as `gpupool`." if added else f"Add {programs} to your PATH.")
    return program


def requested(extras: Sequence[str]) -> str:
    return f"[{','.join(extras)}]" if extras else ""


def torch_flags(uv: Sequence[str], python: str, pins: Path) -> list[str]:
    """uv reads the card's driver, and takes the newest build that it can run, from PyTorch's own index."""
    chosen = (os.environ.get("GPUPOOL_TORCH") or os.environ.get("UV_TORCH_BACKEND") or "auto").strip().lower()
    if chosen == "index":
        return []
    flags = ["--torch-backend", chosen]
    trial = ["pip", "install", "--dry-run", "--no-deps", "--python", python, "--constraints", pins.as_uri()]
    if chosen == "auto" and _ask([*uv, *trial, *flags, "torch"]).returncode:
        tell(_NO_TORCH_INDEX)
        return []
    return flags


def run_uv(command: Sequence[str]) -> None:
    if subprocess.run(command, stdin=subprocess.DEVNULL, env=_environment(), check=False).returncode:
        raise GpupoolError(
            "uv could not install gpupool: it gives the cause above. Check the disk and the connection, "
            "or name a mirror of packages in UV_DEFAULT_INDEX, and run this again"
        )


def _ask(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=_environment() | {"NO_COLOR": "1"},
        encoding="utf-8",
        errors="replace",
        check=False,
    )


def _environment() -> dict[str, str]:
    """uv does not read pip's variables, and torch's build is named by a flag or not at all."""
    environment = {name: value for name, value in os.environ.items() if name != "UV_TORCH_BACKEND"}
    if "PIP_INDEX_URL" in environment and "UV_INDEX_URL" not in environment:
        environment.setdefault("UV_DEFAULT_INDEX", environment["PIP_INDEX_URL"])
    if "PIP_FIND_LINKS" in environment:
        environment.setdefault("UV_FIND_LINKS", ",".join(environment["PIP_FIND_LINKS"].split()))
    return environment


def _default_extras(uv: str) -> list[str]:
    """Every engine, and those of the install that this one replaces."""
    receipt = Path(_ask([uv, "tool", "dir"]).stdout.strip(), "gpupool", "uv-receipt.toml")
    try:
        earlier = tomllib.loads(receipt.read_text(encoding="utf-8"))["tool"]["requirements"][0]["extras"]
    except (OSError, ValueError, LookupError):
        earlier = []
    return list(dict.fromkeys([*ENGINE_EXTRAS, *earlier]))


def _named_extras() -> list[str]:
    named = os.environ["GPUPOOL_EXTRAS"].lower().replace(",", " ").split()
    known = metadata.metadata("gpupool").get_all("Provides-Extra") or []
    if unknown := set(named) - {*known, "none"}:
        raise GpupoolError(f"GPUPOOL_EXTRAS names {min(unknown)!r}. Choose from {', '.join(known)} and none")
    return [each for each in named if each != "none"]


def _builds_kernels() -> bool:
    """A compiler that is there may still not work. If this one does, the first load has nothing to build."""
    try:
        cached_library()
    except KernelsUnavailable:
        tell("No C compiler here can build the CPU kernels, so the ziglang package is added.")
        return False
    return True


def _url(source: str) -> str:
    return source if "://" in source else Path(source).resolve().as_uri()


if __name__ == "__main__":
    try:  # The path goes into a file: PowerShell would garble any letter of it that is not ASCII.
        Path(sys.argv[3]).write_text(str(install(sys.argv[1], sys.argv[2])), encoding="utf-8")
    except GpupoolError as error:
        tell(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
