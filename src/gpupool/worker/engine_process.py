"""One run of an engine's process, from the worker's side."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec

from gpupool.config import GPUConfig
from gpupool.errors import ModelError
from gpupool.host.processes import Child, spawn
from gpupool.protocol.events import Event
from gpupool.protocol.frames import Events
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.worker.pipe import (
    LENGTH,
    Command,
    Errand,
    Load,
    Loaded,
    LoadFailed,
    MeasureModel,
    MeasureSpace,
    Need,
    Reply,
    Start,
    pack,
)
from gpupool.worker.placement import Space

_Answer = TypeVar("_Answer", Loaded, Space, Need)
_REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
_MAX_UNREAD_BYTES = 256 * 1024 * 1024


class EngineProcess:
    def __init__(self, child: Child, info: EngineInfo) -> None:
        self._child = child
        self.info = info

    @property
    def backed_up(self) -> bool:
        """Whether so many commands lie unread that no task should be added to them."""
        return self._child.writer.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES

    def send(self, command: Command) -> None:
        if not self._child.writer.is_closing():
            self._child.writer.write(pack(command))

    def kill(self) -> None:
        self._child.kill()

    async def relay(self, deliver: Callable[[list[Event]], None]) -> None:
        """Deliver each step's events until the process ends."""
        while isinstance(reply := await _read(self._child), Events):
            deliver(reply.events)

    async def end(self) -> str:
        return await self._child.end()


def engine_environment() -> dict[str, str]:
    """What the owner has set outranks these."""
    ours = {
        "OMP_WAIT_POLICY": "PASSIVE",  # torch's idle threads would spin on our kernels' cores
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # so that cards have the numbers that the driver's tools show
    }
    return ours | dict(os.environ)


@asynccontextmanager
async def load_engine(
    program: Sequence[str], kind: ModelType, keys: Mapping[str, Any]
) -> AsyncIterator[EngineProcess]:
    """A process with the model loaded. Raises `ModelError`, as the next two do."""
    async with spawn(program, engine_environment()) as child:
        loaded = await _run_errand(child, Load(dict(keys), kind), Loaded, f"loading {keys['model_id']}")
        yield EngineProcess(child, loaded.info)


async def measure_space(program: Sequence[str], gpu: GPUConfig) -> Space:
    async with spawn(program, engine_environment()) as child:
        errand = MeasureSpace(gpu.cards, gpu.max_memory_gb)
        return await _run_errand(child, errand, Space, "measuring this machine")


async def measure_model(
    program: Sequence[str], kind: ModelType, keys: Mapping[str, Any], space: Space
) -> int:
    """The bytes that a model needs. It is downloaded if need be."""
    async with spawn(program, engine_environment()) as child:
        need = await _run_errand(
            child, MeasureModel(dict(keys), space, kind), Need, f"fetching {keys['model_id']}"
        )
        return need.bytes


async def _run_errand(child: Child, errand: Errand, answer: type[_Answer], doing: str) -> _Answer:
    child.writer.write(pack(Start(errand, logging.getLogger("gpupool").getEffectiveLevel())))
    reply = await _read(child)
    if isinstance(reply, answer):
        return reply
    if isinstance(reply, LoadFailed):
        raise ModelError(reply.message)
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
