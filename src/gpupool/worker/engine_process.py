"""One run of an engine's process, from the worker's side."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from gpupool.errors import ModelError
from gpupool.host.processes import Child, spawn
from gpupool.protocol.events import Event
from gpupool.protocol.frames import Events
from gpupool.protocol.models import EngineInfo
from gpupool.worker.pipe import LENGTH, Command, Load, Loaded, LoadFailed, Reply, pack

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

    async def relay(self, deliver: Callable[[list[Event]], None]) -> str:
        """Deliver each step's events until the process ends, and say how it ended."""
        while isinstance(reply := await _read(self._child), Events):
            deliver(reply.events)
        return await self._child.end()


@asynccontextmanager
async def load_engine(program: Sequence[str], keys: Mapping[str, Any]) -> AsyncIterator[EngineProcess]:
    """A process with the model loaded. Raises `ModelError`."""
    async with spawn(program) as child:
        child.writer.write(pack(Load(dict(keys), logging.getLogger("gpupool").getEffectiveLevel())))
        match await _read(child):
            case Loaded(info):
                yield EngineProcess(child, info)
            case LoadFailed(message):
                raise ModelError(message)
            case _:
                raise ModelError(
                    f"The engine died while loading {keys['model_id']} ({await child.end()}). "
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
