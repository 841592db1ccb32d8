"""What a Python program asks of a language model, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from gpupool.protocol.events import FinishReason


class LLMBackend(StrEnum):
    NATIVE = "native"
    VLLM = "vllm"
    SGLANG = "sglang"
    LLAMACPP = "llamacpp"
    OPENAI = "openai"


@dataclass
class GenerationConfig:
    max_tokens: int | None = None  # None: the engine's `max_new_tokens`
    temperature: float | None = None  # None: the engine's `temperature`. 0: greedy
    top_p: float = 0.9
    top_k: int = 50  # 0: off
    stop_sequences: Sequence[str] | None = None
    stream: bool = False  # for the caller's own use: the method that is called decides
    seed: int | None = None


@dataclass(frozen=True)
class GenerationResult:
    text: str
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int
    finish_reason: FinishReason
    reasoning: str = ""  # what a thinking model wrote before its answer
