"""How a machine's owner reaches its worker: a loopback port, guarded by a secret in the data folder.

A request is one line, the secret and a command. The reply is the worker's `LocalStatus`, once it has obeyed.
"""

import asyncio
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import Literal, get_args

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError
from gpupool.protocol.frames import Lending, ModelStatus
from gpupool.protocol.lanes import Lane

Request = Literal["pause", "resume", "status", "stop"]

_ADDRESS = "control"  # in the data folder: the port and the secret
_PAUSED = "paused"
_HOST = "127.0.0.1"
_PATIENCE = 15.0  # seconds


class LocalModel(Struct, frozen=True):
    status: ModelStatus
    tasks: dict[Lane, int]


class LocalStatus(Struct, frozen=True):
    name: str
    pid: int
    lending: Lending
    resting: str | None  # why a machine that lends takes no task just now
    linked: bool
    models: tuple[LocalModel, ...]
    processes: int  # engines and downloads that have not ended
    tasks_finished: int  # this and the next two since the worker started
    sent_bytes: int
    received_bytes: int


def is_paused(data: DataDir) -> bool:
    return (data.path / _PAUSED).exists()


def request(data: DataDir, command: Request) -> LocalStatus | None:
    """None if no worker runs on this folder. A pause or its end is stored either way.

    "pause" returns once the engines have ended, and "stop" once the worker has.
    """
    if command == "resume":
        data.remove(_PAUSED)
    try:
        if command == "pause":
            data.write(_PAUSED, "`gpupool resume` lends this machine again.")
    finally:  # a full disk is no reason to keep the card
        status = _ask(data, command)
    if command == "stop" and status and _is_running(data, _PATIENCE):
        raise GpupoolError(f"The worker has not stopped. End its process, {status.pid}, and try again.")
    return status


def forget(data: DataDir) -> None:
    """Delete this module's files, once no worker runs."""
    for name in (_PAUSED, _ADDRESS, f"{_ADDRESS}.lock"):
        data.remove(name)


@asynccontextmanager
async def serve_control(
    data: DataDir, obey: Callable[[Request], Awaitable[LocalStatus]]
) -> AsyncIterator[None]:
    secret = secrets.token_hex(32)
    lines = {f"{secret} {command}\n".encode(): command for command in get_args(Request)}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, ValueError):  # it fell silent, hung up, or sent a line without end
                line = await asyncio.wait_for(reader.readline(), _PATIENCE)
                for known, command in lines.items():
                    if secrets.compare_digest(line, known):
                        writer.write(msgspec.json.encode(await obey(command)))
        finally:
            writer.close()

    data.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = _lock(data)  # it says that the address is in force, so that a stale one is not called
    try:
        lock.acquire(timeout=1)  # a request holds it for a moment
    except Timeout:
        raise GpupoolError(f"Another worker uses {data.path}. Give each its own --data-dir.") from None
    with ExitStack() as stack:
        stack.callback(lock.release)
        server = stack.enter_context(closing(await asyncio.start_server(answer, _HOST, 0, limit=1024)))
        data.write(_ADDRESS, f"{server.sockets[0].getsockname()[1]} {secret}")
        yield


def _lock(data: DataDir) -> FileLock:
    return FileLock(data.path / f"{_ADDRESS}.lock", mode=0o600)


def _is_running(data: DataDir, wait: float) -> bool:
    try:
        with _lock(data).acquire(timeout=wait):
            return False
    except Timeout:
        return True
    except OSError as error:
        raise GpupoolError(f"Cannot use {data.path}: {error.strerror}. Run this as its owner.") from None


def _ask(data: DataDir, command: Request) -> LocalStatus | None:
    deadline = time.monotonic() + _PATIENCE
    while data.read(_ADDRESS) and _is_running(data, 0.1):
        # A worker that is just starting or stopping refuses, or hangs up.
        with suppress(OSError, ValueError, msgspec.DecodeError):
            port, secret = data.read(_ADDRESS).split()
            with socket.create_connection((_HOST, int(port)), _PATIENCE) as connection:
                connection.sendall(f"{secret} {command}\n".encode())
                with connection.makefile("rb") as reply:
                    return msgspec.json.decode(reply.read(), type=LocalStatus)
        if time.monotonic() > deadline:
            raise GpupoolError(
                f"The worker on {data.path} does not answer. End its process: its engines end with it."
            )
    return None
