"""Replacing this gpupool with the one that its server hands out."""

import re
import sys
import tempfile
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gpupool.cli import background
from gpupool.cli.installer import requested, run_uv, torch_flags
from gpupool.cli.lifetime import say
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.host.installation import SHIPPED_FOLDER, UV, checkout, pip_install
from gpupool.protocol.join_lines import PACKAGE_PATH
from gpupool.server.package import Wheel, own_wheel
from gpupool.transport.url import reach
from gpupool.worker import control
from gpupool.worker.membership import Member, member_settings, membership

_NAMED = re.compile(r'filename="(gpupool-[\w.!+]+-py3-none-any\.whl)"', re.ASCII)
_IN_EXTRA = re.compile(r"([\w.-]+).*extra == ['\"]([\w-]+)")


def update_from_server(file: Path | None, data: DataDir, insecure: bool) -> None:
    """A service is stopped for it, and started again."""
    member = membership(member_settings(file, data), data)
    remote = member.remote
    verified = remote.url.startswith("https:") and (remote.pin or remote.verify)
    if not (verified or insecure or reach(remote.url) != "public"):
        raise GpupoolError(
            f"Others could alter a package on its way from {remote}, which has no TLS or is not verified. "
            "Ask its admin for an invite with `--tls auto`, or give --insecure"
        )
    ours, theirs = own_wheel().version, fetch_package(member)
    if ours == theirs.version:
        return say(f"gpupool {ours} is the server's version already.")
    if root := checkout():
        raise GpupoolError(f"The server has {theirs.version}, but this runs from a clone. Use git in {root}")
    is_service = background.is_installed(data)
    if control.request(data, "stop" if is_service else "status") and not is_service:
        raise GpupoolError("The worker is running. Stop it with Ctrl-C, and run this again")
    try:
        with data.claim("worker", wait=10):
            _install(theirs)
        say(f"Updated gpupool from {ours} to {theirs.version}.")
    finally:
        if is_service:
            background.start(data)


def fetch_package(member: Member) -> Wheel:
    remote = member.remote
    reply = remote.get(PACKAGE_PATH, member.token)
    if reply.is_success and (name := _NAMED.search(reply.headers.get("Content-Disposition", ""))):
        with suppress(zipfile.BadZipFile, KeyError):
            (wheel := Wheel(name[1], reply.content)).read_metadata("METADATA")
            return wheel
    raise GpupoolError(
        f"{remote} gave no package (it answered {reply.status_code}). It may be an older release, "
        "or may no longer know this machine: `gpupool doctor` says which"
    )


def _install(wheel: Wheel) -> None:
    """At the server's pins, but for torch: the owner's build stays for as long as it will do."""
    with tempfile.TemporaryDirectory() as folder:
        file, pins = Path(folder, wheel.name), Path(folder, "constraints.txt")
        file.write_bytes(wheel.content)
        listed = wheel.read_metadata(f"{SHIPPED_FOLDER}/{pins.name}")
        pins.write_text(re.sub(r"(?m)^torch==.*", "", listed), encoding="utf-8")
        flags = ["--reinstall-package", "gpupool", "--constraints", pins.as_uri()]
        flags += torch_flags(UV, sys.executable, pins) if _is_installed("torch") else []
        run_uv(pip_install(*flags, f"gpupool{requested(_installed_extras())} @ {file.as_uri()}"))


def _installed_extras() -> list[str]:
    """No installer records them, so they are those whose packages are all here."""
    whole: dict[str, bool] = {}
    for requirement in metadata.requires("gpupool") or ():
        if match := _IN_EXTRA.match(requirement):
            whole[match[2]] = whole.get(match[2], True) and _is_installed(match[1])
    return [extra for extra, here in whole.items() if here]


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
