"""Writing a command so that a shell reads it back unchanged."""

import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence


def command_line(words: Sequence[str]) -> str:
    """For a POSIX shell, or for cmd.exe on Windows."""
    if sys.platform == "win32":
        return subprocess.list2cmdline(words)
    return shlex.join(words)


def posix_line(variables: Mapping[str, str], words: Sequence[str]) -> str:
    return " ".join(
        [*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), shlex.join(words)]
    )


def powershell_line(variables: Mapping[str, str], words: Sequence[str]) -> str:
    def quote(text: str) -> str:
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"  # curly quotes end a string too

    command = " ".join(word if re.fullmatch(r"[\w./:-]+", word, re.ASCII) else quote(word) for word in words)
    return "; ".join([*(f"$env:{name}={quote(value)}" for name, value in variables.items()), command])
