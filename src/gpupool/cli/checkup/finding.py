"""What one check of `gpupool doctor` found."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    status: Literal["ok", "warning", "problem"]  # with a warning, the machine can still lend
    topic: str
    text: str
    fix: str | None = None  # None also where `text` is an error's own, which names its fix
