"""Runs a server's program for as long as a block lasts, and keeps the end of its log."""

import asyncio
import logging
import os
import re
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from gpupool.host.processes import python_module, spawn

log = logging.getLogger(__name__)

_LINES = 12
_LONGEST_LINE = 300
_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")  # they would steer a terminal
_EXCEPTION = re.compile(r"\b\w+(Error|Exception): ")


class Log:
    def __init__(self, name: str, secret: str) -> None:
        self.ended = asyncio.Event()  # the program has exited
        self._name = name
        self._secret = secret
        self._last: deque[str] = deque(maxlen=_LINES)
        self._cause: str | None = None

    def tail(self) -> str:
        """A server of several processes ends with a traceback that only points to the first one."""
        cause = [self._cause, "..."] if self._cause and self._cause not in self._last else []
        return "".join(f"\n  {line}" for line in (*cause, *self._last))

    def started(self) -> None:
        """No exception so far has stopped it."""
        self._cause = None

    async def drain(self, output: asyncio.StreamReader) -> None:
        rest = b""
        while chunk := await output.read(2**16):
            *lines, rest = re.split(rb"[\r\n]", rest[: 2**16] + chunk)
            for line in lines:
                self._note(line.decode(errors="replace"))
        self.ended.set()

    def _note(self, written: str) -> None:
        if line := _CODES.sub("", written).replace(self._secret, "********").rstrip():
            log.debug("%s: %s", self._name, line)
            self._last.append(line[:_LONGEST_LINE])
            if not self._cause and _EXCEPTION.search(line) and "WARNING" not in line:
                self._cause = self._last[-1]


@asynccontextmanager
async def supervised(command: Sequence[str], env: Mapping[str, str], secret: str) -> AsyncIterator[Log]:
    """The program and all that it starts also end if this process is killed outright."""
    program = Path(command[0])
    path = os.pathsep.join([str(program.parent), *os.get_exec_path()])  # as if its environment were active
    guarded = [*python_module("gpupool.host.guard"), *command]
    async with spawn(guarded, {**os.environ, "PATH": path, **env}) as child:
        output = Log(program.name, secret)
        draining = asyncio.create_task(output.drain(child.reader))
        try:
            yield output
        finally:
            draining.cancel()
            await asyncio.wait([draining])
