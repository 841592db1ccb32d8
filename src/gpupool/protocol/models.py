"""What a worker says of a model that it has loaded."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class EngineInfo(Struct, frozen=True):
    model: str  # the hub id or folder, as the owner wrote it
    alias: str | None
    device: str
    kernels: Literal["tuned", "plain"]
    context: int  # tokens
    max_batch: Annotated[int, Meta(ge=1)]  # sequences that step together
    spilled_bytes: int  # weights that did not fit the card and live in RAM
    fingerprint: str
