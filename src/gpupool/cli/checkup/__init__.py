"""The checks of `gpupool doctor`. One that fails stops no other."""

import platform
from collections.abc import Callable, Iterator
from pathlib import Path

from gpupool.cli.checkup.finding import Finding
from gpupool.cli.checkup.link import check_link
from gpupool.cli.checkup.machine import check_engines, check_torch
from gpupool.cli.checkup.storage import check_disks, check_models
from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.server.package import own_wheel
from gpupool.worker import control
from gpupool.worker.membership import member_settings


def examine(file: Path | None, server: str | None, model: str | None, data: DataDir) -> Iterator[Finding]:
    try:
        config, readable = member_settings(file, data, model, server), True
        yield Finding("ok", "settings", "They load. `gpupool config show` lists them")
    except GpupoolError as error:
        config, readable = WorkerConfig(), False
        yield Finding("problem", "settings", str(error))
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "gpupool": _describe,
        "torch": lambda: check_torch(config),
        "engines": lambda: check_engines(config),
    }
    if readable:  # else they would try the default hub and folders, and not the owner's
        checks |= {
            "disk": lambda: check_disks(config, data),
            "models": lambda: check_models(config),
            "link": lambda: check_link(config, data, asked=server is not None),
            "worker": lambda: _check_worker(data),
        }
    for topic, check in checks.items():
        try:
            yield from check()
        except GpupoolError as error:
            yield Finding("problem", topic, str(error))


def _describe() -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("ok", "gpupool", f"{own_wheel().version} on {system}")


def _check_worker(data: DataDir) -> Iterator[Finding]:
    if (status := control.request(data, "status")) is None:
        if control.is_paused(data):
            yield Finding("warning", "worker", "This machine is paused", "`gpupool resume` lends it again")
        return
    if reason := status.lending.reason:
        yield Finding("warning", "worker", f"It runs, but does not lend now, since {reason}")
    else:
        yield Finding("ok", "worker", "It runs, and lends")
    for model in status.models:
        if model.status.state == "failed":
            yield Finding("problem", "worker", f"{model.status.model} failed: {model.status.problem}")
