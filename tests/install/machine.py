"""A machine with no gpupool: an empty home outside the checkout, and only the programs that it is given."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.host.liveness import wait_until

ROOT = Path(__file__).parents[2]
BASICS = ("sh", "curl", "mktemp", "rm", "cat", "tr", "sed", "dirname", "realpath", "uname", "ldd")
COMPILER = ("cc", "as", "ld")
opt_in = pytest.mark.skipif(
    not os.environ.get("GPUPOOL_TEST_INSTALL"),
    reason="opt-in: set GPUPOOL_TEST_INSTALL, as in CONTRIBUTING.md",
)


def stand_in(folder, name, script):
    """A program that is a shell script."""
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / name).unlink(missing_ok=True)
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)
    return file


class Machine:
    """It shares this one's caches of packages and models, and asks only the package index for packages."""

    def __init__(self, home, *programs, **variables):
        self.home, self.bin, self.temporary = home, home / "programs", home / "tmp"
        for folder in (self.bin, self.temporary):
            folder.mkdir(parents=True)
        for name in (*BASICS, *programs):
            (self.bin / name).symlink_to(shutil.which(name) or pytest.fail(f"{name} is not installed"))
        (self.bin / "uv").symlink_to(find_uv_bin())
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.env = (
            {"UV_CACHE_DIR": str(cache / "uv"), "HF_HOME": str(cache / "huggingface")}
            | {
                name: value
                for name, value in os.environ.items()
                if name.startswith(("PIP", "UV", "SSL", "HF"))
            }
            | {"HOME": str(home), "PATH": f"{self.bin}:{home}/.local/bin", "TMPDIR": str(self.temporary)}
            | {"UV_PYTHON": sys.base_prefix, "UV_PYTHON_DOWNLOADS": "never", "GPUPOOL_TORCH": "index"}
            | variables
        )

    def in_powershell(self, line):
        """The same as a line for sh."""
        if not (curl := self.bin / "curl.exe").exists():
            curl.symlink_to(self.bin / "curl")
        return shlex.join(
            [shutil.which("pwsh") or pytest.fail("pwsh is not installed"), "-NoProfile", "-c", line]
        )

    def run(self, line, **variables):
        options = {"cwd": self.home, "env": self.env | variables, "capture_output": True, "text": True}
        return subprocess.run(["/bin/sh", "-c", line], timeout=550, **options)

    def output(self, line, **variables):
        done = self.run(line, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def running(self, line, ready, **variables):
        """Gives what it printed until it was `ready`. It is ended as by Ctrl-C."""
        log = self.home / "running.log"
        with log.open("w") as output:
            options = {"cwd": self.home, "env": self.env | variables, "stdout": output, "stderr": output}
            process = subprocess.Popen(["/bin/sh", "-c", line], start_new_session=True, **options)
        try:
            wait_until(lambda: ready in log.read_text() or process.poll() is not None, 550)
            assert process.poll() is None, log.read_text()
            yield log.read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
            process.wait(60)

    @property
    def packages(self):
        (folder,) = self.home.glob(".local/share/uv/tools/gpupool/lib/*/site-packages")
        return folder
