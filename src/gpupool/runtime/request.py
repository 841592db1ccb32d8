"""What the runtime is asked to generate, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0: greedy
    seed: int = 0
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class LogitsMask(Protocol):
    """How a grammar narrows the next token."""

    def allowed(self, generated: Sequence[int]) -> NDArray[np.bool_]:
        """[vocabulary]: which tokens may follow those generated so far."""


@dataclass(frozen=True)
class Request:
    """One sequence. The caller has checked its ids, and that prompt plus `max_tokens` fit the context."""

    id: int
    prompt: Sequence[int]  # never empty
    max_tokens: int  # counts `generated`. 0 only scores the prompt
    sampling: SamplingParams = SamplingParams()
    stop_tokens: frozenset[int] = frozenset()
    choice: int = 0  # with the seed and the position, it fixes each draw
    generated: Sequence[int] = ()  # the answer so far, from an earlier attempt
    cache_salt: str = ""
    logprobs: int | None = None  # how many alternatives to score beside each token. None: no scores
    score_prompt: bool = False  # needs `logprobs`
    background: bool = False  # it steps only when no other request would wait for it
    speculate: bool = True  # False: no step carries a draft for it
    mask: LogitsMask | None = None
    label: str = ""  # what the logs call it
    # What the model takes beside the ids, such as pictures. Only a model that runs whole is given any.
    inputs: Callable[[], Mapping[str, Any]] = dict


class TokenScore(NamedTuple):
    """Log probabilities of the model's own distribution, before penalties and temperature."""

    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Progress:
    """What one step did for one request. After `finish` or `error`, the request is gone."""

    id: int
    tokens: tuple[int, ...] = ()  # a stop token is included
    scores: tuple[TokenScore, ...] = ()  # one for each token, if asked for
    prompt_scores: tuple[TokenScore, ...] = ()  # for prompt[1:], whole, in the request's first progress
    cached: int = 0  # prompt tokens that came from the prefix cache
    finish: Literal["stop", "length"] | None = None
    error: str | None = None
    states: torch.Tensor | None = None  # the result of a session's step, which ends it
