"""Writing a command so that this platform's shell reads it back unchanged."""

import shlex
import subprocess
import sys
from collections.abc import Sequence


def command_line(words: Sequence[str]) -> str:
    """For a POSIX shell, or for cmd.exe on Windows."""
    if sys.platform == "win32":
        return subprocess.list2cmdline(words)
    return shlex.join(words)
