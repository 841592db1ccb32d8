"""Which model suits a machine whose owner named none."""

from typing import NamedTuple

from gpupool.config import DEFAULT_ENGINE_CONFIGS
from gpupool.protocol.assignments import Card
from gpupool.protocol.media import ModelType

READABLE_SPEED = 10  # tokens a second
_BANDWIDTH_USED = 0.7  # the share of the measured bandwidth that decoding is expected to reach
_MEMORY_FACTOR = 1.25  # the weights, and room for a KV cache and activations


class Candidate(NamedTuple):
    model_id: str
    parameters: float

    def fits(self, card: Card, width: int = 2) -> bool:
        return width * self.parameters * _MEMORY_FACTOR <= card.memory_bytes

    def suits(self, card: Card) -> bool:
        speed = _BANDWIDTH_USED * card.bandwidth / (2 * self.parameters)  # a token reads every weight once
        return self.fits(card) and speed >= READABLE_SPEED


def _default(kind: ModelType, parameters: float) -> Candidate:
    return Candidate(DEFAULT_ENGINE_CONFIGS[kind]["model_id"], parameters)


# Best first. All are ungated, Apache-licensed and Llama-shaped, and answer without thinking aloud first.
RANKED = (
    Candidate("Qwen/Qwen2.5-32B-Instruct", 32.8e9),
    Candidate("Qwen/Qwen2.5-14B-Instruct", 14.8e9),
    Candidate("Qwen/Qwen3-4B-Instruct-2507", 4.02e9),
    Candidate("Qwen/Qwen2.5-1.5B-Instruct", 1.54e9),
    Candidate("Qwen/Qwen2.5-0.5B-Instruct", 0.494e9),
    Candidate("HuggingFaceTB/SmolLM2-360M-Instruct", 0.362e9),
    Candidate("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135e9),
)
DEFAULT = _default("llm", 7.62e9)

# For each other type: its default, and then smaller ones.
OTHERS: dict[ModelType, tuple[Candidate, ...]] = {
    "vision": (_default("vision", 8.3e9), Candidate("HuggingFaceTB/SmolVLM-256M-Instruct", 0.26e9)),
    "image_gen": (_default("image_gen", 10.3e9), Candidate("stabilityai/sd-turbo", 1.3e9)),
    "whisper": (
        _default("whisper", 1.55e9),
        Candidate("openai/whisper-small", 0.24e9),
        Candidate("openai/whisper-base", 0.07e9),
        Candidate("openai/whisper-tiny", 0.04e9),
    ),
    "embedding": (
        _default("embedding", 0.33e9),
        Candidate("BAAI/bge-small-zh-v1.5", 0.024e9),
        Candidate("sentence-transformers/all-MiniLM-L6-v2", 0.023e9),
    ),
    "rerank": (_default("rerank", 0.57e9), Candidate("cross-encoder/ms-marco-MiniLM-L6-v2", 0.023e9)),
}


def shortlist(card: Card, kind: ModelType = "llm", from_default: bool = False) -> list[str]:
    """The models to try, in order: those that fit, and the smallest anyway.

    A chat model must also be quick enough to read. With `from_default`, the default chat model leads
    wherever it fits, and only smaller ones follow.
    """
    if kind != "llm":
        *larger, smallest = OTHERS[kind]
        width = 4 if card.device == "cpu" else 2
        return [each.model_id for each in larger if each.fits(card, width)] + [smallest.model_id]
    suited = [each for each in RANKED if each.suits(card) or each is RANKED[-1]]
    if from_default and DEFAULT.fits(card):
        suited = [DEFAULT, *(each for each in suited if each.parameters < DEFAULT.parameters)]
    return [each.model_id for each in suited]
