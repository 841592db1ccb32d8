"""What the engine knows of a loaded model, apart from its weights."""

from dataclasses import dataclass

from gpupool.engines.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextModel:
    name: str  # as clients know it
    tokenizer: Tokenizer
    stop_tokens: frozenset[int]
    context: int  # tokens
    vocabulary: int  # the model's, which may be larger or smaller than the tokenizer's
    fingerprint: str
    temperature: float  # for a task that gives none
    max_new_tokens: int | None  # likewise. None: the rest of the window
