"""The pool's models on a worker: what the worker has to offer them, and what the server asks it to hold."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpupool.protocol.media import ModelType
from gpupool.protocol.rings import BlockRange, Ring

Label = Annotated[str, Meta(max_length=128)]  # percent-encoded in a header, it still passes a proxy
ModelName = Annotated[str, Meta(max_length=4096)]  # it may be a folder's path
ServerPath = Annotated[str, Meta(pattern=r"\A/[!-~]*\Z", max_length=16384)]
Bytes = Annotated[int, Meta(ge=0, le=2**50)]
Rate = Annotated[float, Meta(gt=0, le=1e18)]  # so much a second. The bounds keep NaN out too
CardNumber = Annotated[int, Meta(ge=0, le=1023)]


class Card(Struct, frozen=True):
    """A card that is lent. A machine with none has one: its processor and RAM."""

    number: CardNumber
    device: Literal["cpu", "cuda", "mps"]  # on "cpu", KV pages are float32
    memory_bytes: Bytes  # for weights and pages, were no engine loaded, within the owner's cap
    bandwidth: Rate  # bytes of weights read while decoding
    flops: Rate  # while prefilling, at two for each weight and token
    beyond_cap_bytes: Bytes = 0  # more that is free. Engines' overhead comes out of this first


class Capacity(Struct, frozen=True):
    """What a worker that names no model offers to the pool's."""

    types: Annotated[tuple[ModelType, ...], Meta(max_length=16)]
    cards: Annotated[tuple[Card, ...], Meta(max_length=64)]
    overhead_bytes: Bytes = 0  # what each engine after the first costs its card. The cap does not count it
    cap_bytes: Bytes | None = None  # the owner's, on all the cards together
    spill_bytes: Bytes = 0  # RAM for what does not fit a card, if the owner allows that
    storage_bytes: Bytes | None = None  # the owner's cap on its downloads
    listens: bool = True  # False: hops reach it only by relay
    stages: bool = True  # False: the owner limits its tasks, which only a head or a whole model can count


class DraftFiles(Struct, frozen=True, omit_defaults=True):
    """Where a draft model comes from. The fields are as an `Assignment`'s."""

    model: ModelName
    revision: Label | None = None
    served: ServerPath | None = None


class Assignment(Struct, frozen=True, omit_defaults=True):
    """A model, or some of its layers, that a worker is to hold.

    A worker tells its assignments apart by `model` and `layers`, and has at most one of a model that takes
    tasks: the whole, or a head. A change of `alias`, `loaded` or `ring` leaves the engine running.
    """

    model: ModelName  # a hub id, or a folder on the server
    alias: ModelName | None = None
    type: ModelType = "llm"
    revision: Label | None = None
    quantization: Label | None = None
    context: Annotated[int, Meta(ge=1, le=2**31)] | None = None  # tokens
    layers: BlockRange | None = None  # None: the whole model
    card: CardNumber | None = None  # None, here and below: as the worker sees fit
    bytes: Bytes | None = None  # the least that it needs for weights and pages
    loaded: bool = False  # load it now, and keep it. Else only download it, and load it on demand
    ring: Ring | None = None  # None: a part waits, as a stand-in. Of a pinned part, only this counts
    served: ServerPath | None = None  # where the server gives a folder's files to a worker's token
    draft: DraftFiles | None = None  # for the whole model, or a head


class Download(Struct, frozen=True):
    done_bytes: Bytes
    total_bytes: Bytes

    @property
    def percent(self) -> int:
        return min(self.done_bytes * 100 // (self.total_bytes or 1), 100)
