"""Checks that torch sees the card, that the kernels run, and that the engines are installed."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec

from gpupool.cli.checkup.finding import Finding
from gpupool.config import LLMConfig, WorkerConfig
from gpupool.engines.registry import get_engine, installed_types
from gpupool.engines.servers.backend import attached_url
from gpupool.engines.servers.choice import choose_backend
from gpupool.engines.servers.engine import ServerEngine
from gpupool.host.installation import extra_advice, install_advice
from gpupool.host.processes import python_module, spell_exit
from gpupool.runtime.trial import Trial
from gpupool.worker.cards import CardError, find_cards, newest_cuda
from gpupool.worker.engine_process import engine_environment
from gpupool.worker.named import named_models

_PATIENCE = 300  # seconds, for a first import from a slow disk and a first build
_NVIDIA, _DISPLAY = "0x10de", "0x03"  # on the PCI bus: a vendor, and a class of device
_SLOWER = "Answers will be several times slower"


@dataclass(frozen=True)
class Drivers:
    """What the system says of its cards, whatever torch sees."""

    nvidia: tuple[str, ...] = ()  # names
    newest_cuda: tuple[int, int] = (0, 0)
    nvidia_error: str | None = None  # why its driver does not answer, though there is a card
    amd: bool = False
    hidden_by: str | None = None  # the setting of CUDA_VISIBLE_DEVICES


def check_torch(config: WorkerConfig) -> Iterator[Finding]:
    if not find_spec("torch"):
        text = "It is not installed, so this machine can run a server or another backend, but no model itself"
        yield Finding("warning", "torch", text, extra_advice("all"))
        return
    trial = _run_trial(config.gpu.card)
    if isinstance(trial, str):
        yield Finding("problem", "torch", f"It does not start: {trial}", _rebuild())
        return
    yield judge_torch(trial, _ask_drivers())
    if not trial.device_error:
        yield judge_kernels(trial, sys.platform)


def judge_torch(trial: Trial, drivers: Drivers) -> Finding:
    def problem(text: str, fix: str | None) -> Finding:
        return Finding("problem", "torch", text, fix)

    version = trial.torch
    if trial.device_error:
        fix = None if "gpu.device_id" in trial.device_error else _rebuild()
        return problem(f"{version} cannot use its device: {trial.device_error}", fix)
    if trial.device != "cpu":
        return Finding(
            "ok", "torch", f"{version} runs on {trial.device}: {', '.join(trial.cards) or 'Apple GPU'}"
        )
    if drivers.nvidia:
        card, newest = drivers.nvidia[0], ".".join(map(str, drivers.newest_cuda))
        if trial.cuda is None:
            return problem(f"{version} is built without CUDA, so it cannot see the {card}", _rebuild())
        if int(trial.cuda.split(".")[0]) > drivers.newest_cuda[0]:
            text = f"{version} is built for CUDA {trial.cuda}, but the {card}'s driver runs only {newest}"
            return problem(text, f"update NVIDIA's driver, or {_rebuild()}")
        fix = "restart the machine, as a new or woken driver may need. Give a container `--gpus all`"
        return problem(f"{version} suits the driver, but cannot open the {card}", fix)
    if drivers.nvidia_error:
        text = f"This machine has an NVIDIA card, but no working driver ({drivers.nvidia_error})"
        return problem(text, "install NVIDIA's driver and restart the machine, so that `nvidia-smi` works")
    if drivers.hidden_by is not None:
        text = f"{version} runs on the CPU: CUDA_VISIBLE_DEVICES={drivers.hidden_by!r} leaves it no card"
        return Finding("warning", "torch", text, "unset that variable to lend a card")
    if drivers.amd:  # It may be only the processor's own graphics.
        fix = (
            "add this user to the groups render and video"
            if trial.rocm
            else f"install ROCm, and {_rebuild()}"
        )
        text = f"{version} runs on the CPU, and cannot see AMD's graphics"
        return Finding("warning", "torch", text, f"{fix}. Or lend the card through llama.cpp")
    return Finding("ok", "torch", f"{version} runs on the CPU. No card was found")


def judge_kernels(trial: Trial, system: str) -> Finding:
    if trial.device == "mps":
        return Finding("ok", "kernels", "Apple's GPU runs on torch's own")
    if not (error := trial.kernel_error):
        return Finding("ok", "kernels", f"The tuned ones run on {trial.device}")
    if trial.device == "cpu":
        return Finding("problem", "kernels", f"{_SLOWER}. {error}")
    text = f"{_SLOWER}, since Triton's do not run: {error}"
    if system == "win32":
        return Finding("warning", "kernels", text, "lend from WSL 2: torch brings Triton only on Linux")
    if "No module named" in error:
        return Finding("problem", "kernels", text, _rebuild())
    fix = "Triton needs a C compiler and Python's headers. On Debian or Ubuntu: `apt install gcc python3-dev`"
    return Finding("problem", "kernels", text, fix)


def check_engines(config: WorkerConfig) -> Iterator[Finding]:
    here, wanted, troubles = installed_types(), set(config.supported_types or ()), []
    for kind, keys in named_models(config):
        llm = LLMConfig.parse(keys) if kind == "llm" else LLMConfig()
        if (backend := choose_backend(llm)) == "native":
            wanted.add(kind)
        elif (
            issubclass(engine := get_engine(backend), ServerEngine)
            and not attached_url(llm, backend)
            and (reason := engine.backend(llm).why_not())
        ):
            troubles.append(Finding("problem", "engines", reason))
    if missing := sorted(wanted - {*here}):
        text = f"The settings ask for {', '.join(missing)}, whose libraries are not installed"
        troubles.append(Finding("problem", "engines", text, extra_advice("all")))
    yield from troubles
    if here and not troubles:
        yield Finding("ok", "engines", ", ".join(here))


def _rebuild() -> str:
    return install_advice("torch", "--reinstall-package", "torch", "--torch-backend", "auto")


def _run_trial(card: int) -> Trial | str:
    """Or how it ended."""
    try:
        done = subprocess.run(
            [*python_module("gpupool.runtime.trial"), str(card)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=engine_environment(),
            errors="replace",
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return f"it hung for {_PATIENCE} s"
    if done.returncode:
        return (done.stderr.strip().splitlines() or [spell_exit(done.returncode)])[-1]
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=Trial)


def _ask_drivers() -> Drivers:
    amd, hidden_by = Path("/dev/kfd").exists(), os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        return Drivers(tuple(card.name for card in find_cards(None)), newest_cuda(), None, amd, hidden_by)
    except CardError as error:
        on_bus = any(
            (device / "vendor").read_text().startswith(_NVIDIA)
            and (device / "class").read_text().startswith(_DISPLAY)
            for device in Path("/sys/bus/pci/devices").glob("*")
        )
        return Drivers(nvidia_error=str(error) if on_bus else None, amd=amd)
