"""The settings that suit a model, and where its weights go: pure functions of its description."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpupool.errors import ModelError
from gpupool.hub.selection import spell_bytes

Offload = Literal["none", "components", "layers"]

_FEW_STEPS = re.compile(r"turbo|schnell|lightning", re.IGNORECASE)


class Recipe(NamedTuple):
    """None: the pipeline's own default."""

    steps: int | None = None
    guidance: float | None = None

    @property
    def guided(self) -> bool:
        """Only a guided model reads a negative prompt."""
        return self.guidance is None or self.guidance > 1


def recipe(pipeline: str, model_id: str, *, distilled: bool) -> Recipe:
    """A model distilled for few steps shares its pipeline, whose defaults suit only its slower parent."""
    name = re.split(r"[/\\]", model_id.rstrip("/\\"))[-1]
    if not distilled and not _FEW_STEPS.search(name):
        return Recipe()
    return Recipe(steps=8 if pipeline.startswith("ZImage") else 4, guidance=0.0)


def offload(components: Sequence[int], room: int, *, allowed: bool) -> Offload:
    """`components` are the bytes of each network's weights, and `room` what the card has for them."""
    if sum(components) <= room:
        return "none"
    if not allowed:
        raise ModelError(
            f"The model's weights take {spell_bytes(sum(components))}, and there is room for "
            f"{spell_bytes(max(room, 0))}. Choose a smaller model, or on a card set enable_cpu_offload."
        )
    return "components" if max(components) <= room else "layers"
