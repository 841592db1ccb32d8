"""One run of an engine's process, from the worker's side."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec

from gpupool.errors import AccessError, ModelError
from gpupool.host.logs import log_format
from gpupool.host.processes import Child, spawn
from gpupool.protocol.assignments import Download
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.worker.pipe import (
    LENGTH,
    Command,
    Errand,
    Found,
    Load,
    Loaded,
    LoadFailed,
    Need,
    News,
    Progress,
    Reply,
    Start,
    pack,
)
from gpupool.worker.placement import Space

Watcher = Callable[[Download], None]

_Answer = TypeVar("_Answer", Loaded, Space, Need, Found)
_REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
_ON_OUR_KERNELS = ("llm", "whisper")
_MAX_UNREAD_BYTES = 256 * 1024 * 1024


class EngineProcess:
    def __init__(self, child: Child, info: EngineInfo) -> None:
        self._child = child
        self.info = info

    @property
    def backed_up(self) -> bool:
        """Whether so many commands lie unread that no work should be added to them."""
        return self._child.writer.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES

    def send(self, command: Command) -> None:
        if not self._child.writer.is_closing():
            self._child.writer.write(pack(command))

    def kill(self) -> None:
        self._child.kill()

    async def relay(self, hear: Callable[[News], None]) -> None:
        """Pass on what the engine says until the process ends."""
        while isinstance(reply := await _read(self._child), News):
            hear(reply)

    async def end(self) -> str:
        return await self._child.end()


def engine_environment(kind: ModelType = "llm") -> dict[str, str]:
    """What the owner has set outranks these."""
    ours = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # so that cards have the numbers that the driver's tools show
    if kind in _ON_OUR_KERNELS:  # on torch alone, waking its threads for each operation costs a fifth
        ours["OMP_WAIT_POLICY"] = "PASSIVE"  # torch's idle threads would spin on our kernels' cores
    return ours | dict(os.environ)


@asynccontextmanager
async def load_engine(program: Sequence[str], errand: Load, watch: Watcher) -> AsyncIterator[EngineProcess]:
    """A process with the model loaded. Raises `ModelError`, as the next one does."""
    async with spawn(program, engine_environment(errand.kind)) as child:
        loaded = await _ask(child, errand, Loaded, f"loading {errand.keys['model_id']}", watch)
        yield EngineProcess(child, loaded.info)


async def run_errand(
    program: Sequence[str], errand: Errand, answer: type[_Answer], doing: str, watch: Watcher | None = None
) -> _Answer:
    """In a process of its own, so that it can be stopped at any moment."""
    async with spawn(program, engine_environment()) as child:
        return await _ask(child, errand, answer, doing, watch)


async def _ask(
    child: Child, errand: Errand, answer: type[_Answer], doing: str, watch: Watcher | None
) -> _Answer:
    child.writer.write(pack(Start(errand, logging.getLogger("gpupool").getEffectiveLevel(), log_format())))
    while isinstance(reply := await _read(child), Progress):
        if watch:
            watch(reply.download)
    if isinstance(reply, answer):
        return reply
    if isinstance(reply, LoadFailed):
        raise (AccessError if reply.denied else ModelError)(reply.message)
    raise ModelError(
        f"The engine died while {doing} ({await child.end()}). "
        "If memory ran out, close other programs or choose a smaller model."
    )


async def _read(child: Child) -> Reply | None:
    """None once the process has ended, or is past understanding."""
    try:
        (size,) = LENGTH.unpack(await child.reader.readexactly(LENGTH.size))
        return _REPLIES.decode(await child.reader.readexactly(size))
    except asyncio.IncompleteReadError:
        return None
    except msgspec.DecodeError as error:
        logging.getLogger(__name__).error("The engine sent a malformed message: %s", error)
        return None
