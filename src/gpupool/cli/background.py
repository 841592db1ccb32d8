"""The worker as a service of the system, started as its owner would start it from this terminal.

What it starts with is kept in the data folder, where only the owner can read it: `HF_TOKEN` may be among it.
"""

import hashlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from gpupool.cli.terminal import tell
from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir
from gpupool.host.processes import python_module
from gpupool.host.services import Service, service_for
from gpupool.transport.dial import Refused
from gpupool.transport.link import VersionMismatch
from gpupool.worker import control
from gpupool.worker.membership import member_settings, membership

_FILE = "service.json"
_LOG = "worker.log"
_KEPT = re.compile(
    r"(GPU|HF|CUDA|HIP|ROCR|HSA|OMP|TRITON|SSL_CERT)_\w+|GPUPOOL_(CACHE_DIR|MAX_\w+)|XDG_CACHE_HOME"
    r"|(HTTPS?|WSS?|ALL|NO)_PROXY|PATH|LD_LIBRARY_PATH|CC",
    re.IGNORECASE,
)


class _Launch(Struct, frozen=True):
    folder: str  # where `config.yaml` and `.env` are looked for
    variables: dict[str, str]
    config: str | None
    model: str | None


def install(file: Path | None, model: str | None, data: DataDir) -> list[str]:
    """It takes over from a worker that runs on this folder. Gives lines for the owner."""
    variables = {name: value for name, value in os.environ.items() if _KEPT.fullmatch(name)}  # before `.env`
    membership(member_settings(file, data, model), data)
    launch = _Launch(str(Path.cwd()), variables, str(file) if file else None, model)
    service, took_over = _service(data), control.request(data, "stop")
    remove(data)
    with data.claim("worker", wait=10):  # once a worker that was stopped has let go
        data.write(_FILE, msgspec.json.format(msgspec.json.encode(launch)).decode())
    try:
        when = service.enable()
    except BaseException:
        data.remove(_FILE)
        if took_over:
            tell("The worker that was running has stopped. `gpupool worker` starts it again.")
        raise
    return [
        f"The worker now runs in the background{', in place of the one that ran' * bool(took_over)}.",
        f"Starts:   {when}",
        f"Settings: {Path.cwd() / file if file else f'any config.yaml and .env in {Path.cwd()}'}",
        f"Log:      {service.reading_log or data.path / _LOG}",
    ]


def is_installed(data: DataDir) -> bool:
    return bool(data.read(_FILE))


def start(data: DataDir) -> None:
    _service(data).start()


def remove(data: DataDir) -> bool:
    """Stops it too. False if there was none."""
    if not is_installed(data):
        return False
    _service(data).remove()
    data.remove(_FILE)
    return True


def run(data: DataDir) -> None:
    """What the system runs. It ends without failing where starting again could not help."""
    from gpupool.cli.lender import run_worker

    if _service(data).reading_log is None:
        _write_to(data.path / _LOG)
    try:
        launch = msgspec.json.decode(data.read(_FILE), type=_Launch)
        os.chdir(launch.folder)
    except (msgspec.DecodeError, OSError) as error:
        raise ConfigError(
            f"The service cannot start ({error}). Run `gpupool service install` again"
        ) from None
    os.environ.update(launch.variables)
    try:
        run_worker(Path(launch.config) if launch.config else None, None, None, launch.model, data)
    except (Refused, VersionMismatch) as error:
        if isinstance(error, Refused) and error.code != "revoked":
            raise  # the server may be on the wrong database for a while
        tell(f"error: {error}")


def _service(data: DataDir) -> Service:
    """Each data folder has its own."""
    folder = data.path.resolve()
    name = "gpupool"
    if folder != DataDir().path.resolve():
        name += f"-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
    return service_for(name, [*python_module("gpupool"), "service", "run", "--data-dir", str(folder)], folder)


def _write_to(log: Path) -> None:
    """The engines' output too. The run before this one is kept."""
    with suppress(FileNotFoundError):
        log.replace(log.with_suffix(".old.log"))
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
