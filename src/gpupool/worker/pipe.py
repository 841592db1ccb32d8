"""What a worker and an engine's process say over their pipes. Each message follows its length."""

import struct
from typing import Any

import msgspec
from msgspec import Struct

from gpupool.protocol.frames import Events, Submit
from gpupool.protocol.models import EngineInfo

LENGTH = struct.Struct(">I")


class Load(Struct, frozen=True, tag="load"):
    """The first message. Answered by `Loaded` or `LoadFailed`."""

    keys: dict[str, Any]  # the engine checks them
    log_level: int


class Cancel(Struct, frozen=True, tag="cancel"):
    task: str


class Loaded(Struct, frozen=True, tag="loaded"):
    info: EngineInfo


class LoadFailed(Struct, frozen=True, tag="load_failed"):
    message: str


Command = Submit | Cancel
Reply = Loaded | LoadFailed | Events


def pack(message: Load | Command | Reply) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data
