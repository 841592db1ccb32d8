"""What a worker and an engine's process say over their pipes. Each message follows its length."""

import struct
from typing import Any

import msgspec
from msgspec import Struct

from gpupool.protocol.frames import Events, Submit
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.worker.placement import Space

LENGTH = struct.Struct(">I")


class Load(Struct, frozen=True, tag="load"):
    """Answered by `Loaded`. Commands follow."""

    keys: dict[str, Any]  # the engine checks them
    kind: ModelType


class MeasureSpace(Struct, frozen=True, tag="measure_space"):
    """Answered by `Space`."""

    cards: list[int] | None  # None: all
    max_memory_gb: float | None


class MeasureModel(Struct, frozen=True, tag="measure_model"):
    """Answered by `Need`."""

    keys: dict[str, Any]
    space: Space
    kind: ModelType


Errand = Load | MeasureSpace | MeasureModel


class Start(Struct, frozen=True):
    """The first message. Any errand may be answered by `LoadFailed`."""

    errand: Errand
    log_level: int


class Cancel(Struct, frozen=True, tag="cancel"):
    task: str


class Loaded(Struct, frozen=True, tag="loaded"):
    info: EngineInfo


class Need(Struct, frozen=True, tag="need"):
    bytes: int


class LoadFailed(Struct, frozen=True, tag="load_failed"):
    message: str


Command = Submit | Cancel
Reply = Loaded | Space | Need | LoadFailed | Events


def pack(message: Start | Command | Reply) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data
