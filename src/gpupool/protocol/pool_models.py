"""The pool's models as the admin adds them, and sees them placed."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpupool.protocol.assignments import Download
from gpupool.protocol.media import ModelType
from gpupool.protocol.rings import BlockRange

MODELS_PATH = "/api/v1/models"
UNLOAD_PATH = "/api/v1/models/unload"
PLAN_PATH = "/api/v1/models/plan"

_Name = Annotated[str, Meta(min_length=1, max_length=512)]
_Label = Annotated[str, Meta(min_length=1, max_length=128)]

ModelState = Literal[
    "ready",
    "loading",  # also while its ring is being formed or repaired
    "downloading",
    "idle",  # a request would load it
    "unavailable",
]


class ModelRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    model: _Name  # a hub id, or a folder on the server
    alias: _Label | None = None
    type: ModelType | None = None  # None: as its files show
    revision: _Label | None = None
    quantization: _Label | None = None
    context: Annotated[int, Meta(ge=1, lt=2**31)] | None = None  # tokens
    keep_loaded: bool | None = None
    draft: _Name | None = None  # a smaller model with the same tokenizer, named as `model` is


class ModelName(Struct, frozen=True):
    model: _Name  # in a request, an alias will do


class PartView(Struct, frozen=True):
    """A model, or some of its layers, on a worker."""

    worker_id: str
    worker: str
    layers: BlockRange | None  # None: the whole model
    bytes: int | None  # of memory, for weights and one full context. None: its owner pinned it
    stand_in: bool = False
    state: Literal["planned", "downloading", "idle", "loading", "ready", "failed"] = "planned"
    download: Download | None = None


class MemberView(Struct, frozen=True):
    worker_id: str
    worker: str
    region: str
    guest: bool
    layers: BlockRange
    relayed: bool  # the hop to it passes through the server


class RingView(Struct, frozen=True):
    epoch: int
    closed: bool
    members: tuple[MemberView, ...]  # in layer order
    context: int  # the least of its members', as is the next
    max_batch: int


class PassedOver(Struct, frozen=True):
    worker_id: str
    worker: str
    reason: str


class ModelView(Struct, frozen=True, kw_only=True):
    """A model that the admin added, or one whose layers its workers' owners have pinned."""

    model: str
    alias: str | None
    type: ModelType
    state: ModelState
    problem: str | None = None
    added_at: float | None = None  # Unix seconds. None: it is only pinned
    revision: str | None = None
    quantization: str | None = None
    context: int = 0  # tokens. 0: it has none, or that is not known yet
    keep_loaded: bool = False
    draft: str | None = None
    download_bytes: int | None = None
    layers: int = 0
    parts: tuple[PartView, ...] = ()
    rings: tuple[RingView, ...] = ()
    gaps: tuple[BlockRange, ...] = ()  # the layers that nobody holds
    passed_over: tuple[PassedOver, ...] = ()
    needs_guests: bool = False  # it cannot run on members' machines alone
    regions: tuple[str, ...] = ()  # those within which all of it is held

    @property
    def names(self) -> tuple[str, ...]:
        return (self.alias, self.model) if self.alias else (self.model,)


class Alternative(Struct, frozen=True):
    """Options with which a model would fit."""

    quantization: str | None
    context: int | None


class PlanView(Struct, frozen=True, kw_only=True):
    """Where a model goes. It has no parts if it does not fit."""

    model: str
    alias: str | None
    type: ModelType
    revision: str | None
    quantization: str | None
    context: int
    layers: int
    download_bytes: int
    memory_bytes: int  # on one machine
    fits: bool
    parts: tuple[PartView, ...] = ()
    passed_over: tuple[PassedOver, ...] = ()
    tokens_per_second: float | None = None  # of one answer
    prompt_tokens: int | None = None  # a long prompt,
    prompt_seconds: float | None = None  # and the wait for its first token
    relayed_hops: int = 0
    missing_bytes: int = 0
    problem: str | None = None
    alternatives: tuple[Alternative, ...] = ()
