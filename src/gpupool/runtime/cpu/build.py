"""Compiles the kernels' C source for this processor, once, into a cache."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpupool.errors import GpupoolError
from gpupool.host.installation import install_advice

SOURCES = Path(__file__).with_name("native")
ZIG = (sys.executable, "-m", "ziglang", "cc")
# GCC for Windows does not align the stack for AVX registers, and its code crashes.
_SYSTEM_COMPILERS = ("clang",) if sys.platform == "win32" else ("cc", "gcc", "clang")
_INSTALL = f"install {'Clang' if sys.platform == 'win32' else 'GCC or Clang'}, or {install_advice('ziglang')}"


class KernelsUnavailable(GpupoolError):
    """The kernels cannot be built or loaded on this machine."""


class _CompilerError(Exception):
    """One compiler failed. Another may yet work."""


def cached_library() -> Path:
    """The library for this processor, built now by the first compiler that works, unless it is cached."""
    compilers = _compilers()
    if not compilers:
        raise KernelsUnavailable(f"No C compiler was found to build the CPU kernels: {_INSTALL}.")
    failures = []
    for compiler in compilers:
        try:
            return _build_once(compiler)
        except _CompilerError as error:
            failures.append(f"`{' '.join(compiler)}` failed ({error})")
    fix = "point CC at GCC or Clang, or unset it" if os.environ.get("CC") else _INSTALL
    raise KernelsUnavailable(f"The CPU kernels could not be built: {'; '.join(failures)}. To fix it, {fix}.")


def compile_library(command: Sequence[str], system: str, output: Path) -> None:
    """`command` is a compiler with its choice of processor, and `system` the target's `sys.platform`."""
    _run([*command, *_flags(system), str(SOURCES / "kernels.c"), "-o", str(output)])


def _flags(system: str) -> list[str]:
    flags = ["-std=gnu11", "-O2", "-shared", "-ffreestanding", "-fno-stack-protector", "-fvisibility=hidden"]
    flags += ["-ffp-contract=off", "-fno-math-errno", "-g0"]
    if system == "darwin":  # its linker insists on the system library, though nothing calls it
        return flags
    return [*flags, "-nostdlib"] if system == "win32" else [*flags, "-nostdlib", "-fPIC", "-Wl,-z,defs"]


def _compilers() -> list[list[str]]:
    if chosen := os.environ.get("CC"):
        try:
            return [[chosen] if shutil.which(chosen) else shlex.split(chosen, posix=os.name == "posix")]
        except ValueError as error:
            raise KernelsUnavailable(
                f"CC is not a valid command ({error}): correct it or unset it."
            ) from None
    found = [[path] for name in _SYSTEM_COMPILERS if (path := shutil.which(name))]
    return [*found, list(ZIG)] if importlib.util.find_spec("ziglang") else found


def _build_once(compiler: list[str]) -> Path:
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    native = ["-mcpu=native", "-mno-outline-atomics"] if is_arm else ["-march=native"]
    names_processor = any(word.startswith(("-march=", "-mcpu=")) for word in compiler)
    command = compiler if names_processor else compiler + native
    # The predefined macros name the compiler's version and every instruction set that it may use.
    macros = _run([*command, "-dM", "-E", str(SOURCES / "kernel.h"), "-ffreestanding"])
    key = hashlib.sha256(repr((command, _flags(sys.platform), sorted(macros.splitlines()))).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        key.update(source.read_bytes())

    folder = _cache_folder() / "kernels"
    library = folder / f"{key.hexdigest()[:32]}{'.dll' if sys.platform == 'win32' else '.so'}"
    try:
        if not library.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as private:
                built = Path(private, library.name)
                compile_library(command, sys.platform, built)
                _publish(built, library)
    except OSError as error:
        raise KernelsUnavailable(
            f"The CPU kernels cannot be stored in {folder} ({error.strerror}): "
            "set GPUPOOL_CACHE_DIR to a folder that you can write to."
        ) from error
    return library


def _publish(built: Path, library: Path) -> None:
    """Other processes see the whole file or none."""
    try:
        built.replace(library)
    except PermissionError:  # Windows will not replace a copy that another process has built and loaded
        if not library.exists():
            raise


def _cache_folder() -> Path:
    if chosen := os.environ.get("GPUPOOL_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.environ.get(variable) or default).expanduser().absolute() / "gpupool"


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except OSError as error:
        raise _CompilerError(error.strerror) from error
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        raise _CompilerError(next((line for line in lines if "error" in line), lines[-1]))
    return result.stdout
