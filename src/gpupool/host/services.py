"""Having the system start a command at boot or login: systemd, launchd, and Windows' Task Scheduler.

Each starts it again a minute after it fails, and leaves it be once it has exited with status 0.
"""

import getpass
import os
import plistlib
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

from gpupool.errors import GpupoolError
from gpupool.host.shell import command_line

_DESCRIPTION = "Lends this machine to a gpupool"
_REST_SECONDS = 60

Commands = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Service:
    """A definition, and the manager's commands for it."""

    file: Path
    content: bytes
    enabling: Commands  # these start it too
    starting: Commands
    disabling: Commands  # these stop it too
    when: str  # it starts
    reading_log: str | None = None  # None: the manager keeps no output
    at_boot: Sequence[str] = ()  # a command that makes it start at boot instead, if the user may

    def enable(self) -> str:
        """Says when it will start."""
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.write_bytes(self.content)
        except OSError as error:
            raise GpupoolError(f"Cannot write {self.file}: {error.strerror}") from None
        try:
            _must(self.enabling)
        except GpupoolError:
            self.remove()
            raise
        if not self.at_boot:
            return self.when
        if _failure(self.at_boot):
            return f"{self.when}. To start it at boot, run `sudo {command_line(self.at_boot)}`"
        return "at boot"

    def start(self) -> None:
        _must(self.starting)

    def remove(self) -> None:
        for command in self.disabling:
            _failure(command)  # the manager may have forgotten it already
        try:
            self.file.unlink(missing_ok=True)
        except OSError as error:
            raise GpupoolError(f"Cannot delete {self.file}: {error.strerror}") from None


def service_for(name: str, command: Sequence[str], folder: Path) -> Service:
    """`folder` keeps the definition where the system has no place for it."""
    if sys.platform == "win32":
        return scheduled_task(name, command, folder)
    if sys.platform == "darwin":
        return launch_agent(name, command, os.getuid())
    return systemd_unit(name, command, os.getuid())


def systemd_unit(name: str, command: Sequence[str], user: int) -> Service:
    """The system's for root, and else the user's own."""

    def quote(word: str) -> str:
        spelt = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "%": "%%"}
        return f'"{word.translate(str.maketrans(spelt))}"'

    # The colon keeps a `$` as it is. A stop signals the worker alone, which ends its own engines.
    unit = f"""\
[Unit]
Description={_DESCRIPTION}

[Service]
ExecStart=:{" ".join(map(quote, command))}
Restart=on-failure
RestartSec={_REST_SECONDS}
KillMode=mixed

[Install]
WantedBy={"default" if user else "multi-user"}.target
"""
    scope = ["--user"] if user else []
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd", "user")
    control, name = ["systemctl", *scope], f"{name}.service"
    return Service(
        (own if user else Path("/etc/systemd/system")) / name,
        os.fsencode(unit),
        enabling=[[*control, "daemon-reload"], [*control, "enable", "--now", name]],
        starting=[[*control, "restart", name]],
        disabling=[[*control, "disable", "--now", name]],
        when="when you log in" if user else "at boot",
        reading_log=command_line(["journalctl", *scope, "--follow", "--unit", name]),
        at_boot=["loginctl", "--no-ask-password", "enable-linger", str(user)] if user else (),
    )


def launch_agent(name: str, command: Sequence[str], user: int) -> Service:
    file = Path.home() / "Library" / "LaunchAgents" / f"{name}.plist"
    agent = {
        "Label": name,
        "ProgramArguments": list(command),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ThrottleInterval": _REST_SECONDS,
        "ProcessType": "Interactive",  # others get less of the processor and the disk
    }
    return Service(
        file,
        plistlib.dumps(agent),
        enabling=[["launchctl", "bootstrap", f"gui/{user}", str(file)]],
        starting=[["launchctl", "kickstart", "-k", f"gui/{user}/{name}"]],
        disabling=[["launchctl", "bootout", f"gui/{user}/{name}"]],
        when="when you log in",
    )


def scheduled_task(name: str, command: Sequence[str], folder: Path) -> Service:
    """By default a task would stop on battery and after three days, and run at low priority in a window."""
    user = escape("\\".join(filter(None, (os.environ.get("USERDOMAIN"), getpass.getuser()))))
    task = f"""\
<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo><Description>{_DESCRIPTION}</Description></RegistrationInfo>
  <Triggers><LogonTrigger><UserId>{user}</UserId></LogonTrigger></Triggers>
  <Principals>
    <Principal id="Owner"><UserId>{user}</UserId><LogonType>InteractiveToken</LogonType></Principal>
  </Principals>
  <Settings>
    <MultipleInstancesPolicy>StopExisting</MultipleInstancesPolicy>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>5</Priority>
    <RestartOnFailure><Interval>PT{_REST_SECONDS // 60}M</Interval><Count>255</Count></RestartOnFailure>
  </Settings>
  <Actions Context="Owner">
    <Exec>
      <Command>%SystemRoot%\\System32\\conhost.exe</Command>
      <Arguments>--headless {escape(subprocess.list2cmdline(command))}</Arguments>
    </Exec>
  </Actions>
</Task>
"""
    file, run = folder / "service.xml", ["schtasks", "/Run", "/TN", name]
    return Service(
        file,
        task.encode("utf-16"),
        enabling=[["schtasks", "/Create", "/F", "/TN", name, "/XML", str(file)], run],
        starting=[run],
        disabling=[["schtasks", "/End", "/TN", name], ["schtasks", "/Delete", "/F", "/TN", name]],
        when="when you log in",
    )


def _must(commands: Commands) -> None:
    for command in commands:
        if cause := _failure(command):
            raise GpupoolError(
                f"`{command_line(command)}` failed: {cause}. Run this from your own login, or start "
                "`gpupool worker` in some other way, such as a container's restart policy"
            )


def _failure(command: Sequence[str]) -> str | None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except OSError as error:
        return error.strerror
    said = " ".join(done.stderr.split()).rstrip(".")
    return (said or f"exit code {done.returncode}") if done.returncode else None
