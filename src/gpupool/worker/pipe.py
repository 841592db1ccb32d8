"""What a worker and an engine's process say over their pipes. Each message follows its length."""

import struct
from typing import Any

import msgspec
from msgspec import Struct

from gpupool.host.logs import LogFormat
from gpupool.protocol.assignments import Download
from gpupool.protocol.frames import Events, Submit
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.rings import Ring, RingReport
from gpupool.transport.dial import Remote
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
    threads: int | None = None
    in_full: bool = False  # measure the cards' speeds too


class ServerFolder(Struct, frozen=True):
    server: Remote
    path: str
    token: str


class MeasureModel(Struct, frozen=True, tag="measure_model"):
    """Fetch a model. Answered by `Need`."""

    keys: dict[str, Any]
    kind: ModelType
    space: Space
    source: ServerFolder | None = None  # None: the hub, or a folder here
    keep: tuple[str, ...] | None = None  # the models whose downloads may not be deleted for room. None: all
    draft_source: ServerFolder | None = None


class FindModel(Struct, frozen=True, tag="find_model"):
    """Answered by `Found`: the first of the candidates that could be fetched."""

    keys: dict[str, Any]
    candidates: list[str]


Errand = Load | MeasureSpace | MeasureModel | FindModel


class Start(Struct, frozen=True):
    """The first message. Any errand may be answered by `LoadFailed`, and `Progress` may come first."""

    errand: Errand
    log_level: int
    log_format: LogFormat = "text"


class Cancel(Struct, frozen=True, tag="cancel"):
    task: str


class Join(Struct, frozen=True, tag="join"):
    ring: Ring
    index: int


class Leave(Struct, frozen=True, tag="leave"):
    pass


class Passed(Struct, frozen=True, tag="passed"):
    """A hop, into the engine or out of it."""

    epoch: int
    data: bytes


class Reported(Struct, frozen=True, tag="reported"):
    report: RingReport


class Progress(Struct, frozen=True, tag="progress"):
    download: Download


class Loaded(Struct, frozen=True, tag="loaded"):
    info: EngineInfo


class Need(Struct, frozen=True, tag="need"):
    bytes: int
    folder: str | None = None  # the copy of a server's folder
    context: int | None = None  # tokens
    draft_folder: str | None = None  # as `folder`


class Found(Struct, frozen=True, tag="found"):
    model_id: str
    context: int  # tokens


class LoadFailed(Struct, frozen=True, tag="load_failed"):
    message: str
    denied: bool = False  # by the hub, to this machine's token


Command = Submit | Cancel | Join | Leave | Passed
News = Events | Passed | Reported
Reply = Loaded | Space | Need | Found | LoadFailed | Progress | News


def pack(message: Start | Command | Reply) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data
