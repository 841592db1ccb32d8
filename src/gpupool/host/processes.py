"""Child processes that talk over a pair of pipes and never outlive their parent."""

import asyncio
import ctypes
import os
import signal
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO, NoReturn

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def kill(self) -> None:
        """End the child and, on POSIX, whatever it has started."""
        # macOS answers PermissionError for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                os.killpg(self.process.pid, signal.SIGKILL)

    async def end(self) -> str:
        """Kill the child if it still runs, and say how it ended."""
        self.kill()
        self.writer.close()
        await self.reader.read()  # a process is not reaped while its output lies unread
        return spell_exit(await self.process.wait())


def spell_exit(code: int) -> str:
    return f"signal {-code}" if code < 0 else f"exit code {code}"


def python_module(name: str) -> list[str]:
    """The command that runs a module in this interpreter, with the current folder off the import path."""
    return [sys.executable, "-P", "-m", name]


@asynccontextmanager
async def spawn(command: Sequence[str], env: Mapping[str, str] | None = None) -> AsyncIterator[Child]:
    """Run a program that calls `parent_pipes`. It is out of Ctrl-C's reach: leaving the block ends it."""
    flags = 0
    if sys.platform == "win32":
        from subprocess import CREATE_NEW_PROCESS_GROUP

        flags = CREATE_NEW_PROCESS_GROUP
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, env=env, start_new_session=True, creationflags=flags
    )
    assert process.stdout is not None
    assert process.stdin is not None
    child = Child(process, process.stdout, process.stdin)
    try:
        yield child
    finally:
        ending = asyncio.ensure_future(child.end())
        try:
            await asyncio.shield(ending)
        finally:
            await ending  # even if cancelled just now: whoever waits for this task waits for the memory


def parent_pipes() -> tuple[BinaryIO, BinaryIO]:
    """In a spawned child: take the pipes from and to the parent, where no stray `print` can reach them.

    The first one ends when the parent dies, however it dies, and the child must then call `exit_group`.
    On Linux the kernel also kills the child, even if it is stuck in native code.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return pipes


def exit_group() -> NoReturn:
    """In a spawned child: end at once, from any thread, and on POSIX take its own children along."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError):  # it leads no group if it was started by hand
            os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
