"""Writing a command so that a shell reads it back unchanged."""

import base64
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


def powershell_line(variables: Mapping[str, str], words: Sequence[str], block: str = "") -> str:
    """`block` is PowerShell's own code, to which the words are then arguments."""

    def quote(text: str) -> str:
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"  # curly quotes end a string too

    command = " ".join(word if re.fullmatch(r"[\w./:-]+", word, re.ASCII) else quote(word) for word in words)
    settings = (f"$env:{name}={quote(value)}" for name, value in variables.items())
    return "; ".join([*settings, f"{block} {command}".lstrip()])


def pinning_flags(pin: str | None) -> list[str]:
    """For curl. The key is checked in place of the name, which need not be the server's own."""
    if pin is None:
        return []
    digest = base64.b64encode(base64.urlsafe_b64decode(pin + "=")).decode()
    return ["--insecure", "--pinnedpubkey", f"sha256//{digest}"]
