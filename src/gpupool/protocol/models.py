"""What a worker says of a model that it has loaded."""

from typing import Literal

from msgspec import Struct

from gpupool.protocol.rings import Part


class EngineInfo(Struct, frozen=True):
    model: str  # the hub id or folder, as the owner wrote it
    alias: str | None
    device: str
    kernels: Literal["tuned", "plain"]
    context: int  # tokens
    max_batch: int  # sequences that step together
    spilled_bytes: int  # weights that did not fit the card and live in RAM
    fingerprint: str
    part: Part | None = None  # None: it holds the whole model
    sees: bool = False  # a model on another server that takes pictures, and so serves as a vision model
