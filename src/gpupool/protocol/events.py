"""What an engine reports about a task: `Accepted`, then `Output`s. A `Failed` may end it at any point."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from gpupool.errors import GpupoolError
from gpupool.protocol.media import MediaResult
from gpupool.protocol.tasks import Sampling

FinishReason = Literal["stop", "length", "tool_calls"]
ErrorCode = Literal[
    "invalid_request",
    "context_length_exceeded",
    "model_not_found",
    "overloaded",  # there is no room now; the same request may work later
    "unavailable",  # no worker serves the model now, or the one that did was lost
    "timeout",
    "engine_error",
    "forbidden",  # the key may not do this
    "rate_limited",  # the key is past its rate, its concurrency or its share of the queue
    "budget_exceeded",
    "not_found",
    "conflict",
    "storage_full",
    # From a worker, for dispatch to act on. Each says that another attempt may succeed.
    "declined",  # the owner's rules refuse it now
    "interrupted",  # lending ended, or its model had to make way, while it ran
    "engine_crashed",  # its engine died or hung, perhaps because of it
]


class Accepted(Struct, frozen=True, tag="accepted"):
    """Everything that another worker needs to continue the task. A media task needs nothing."""

    prompts: tuple[tuple[int, ...], ...] = ()
    sampling: Sampling = Sampling()  # with no None left
    fingerprint: str = ""
    resumable: bool = True  # False: once a client has had output, no other attempt can go on from it


class Logprob(Struct, frozen=True, array_like=True):
    token: bytes  # may end inside a character
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[tuple[bytes, float], ...] = ()


class CallDelta(Struct, frozen=True, omit_defaults=True):
    """A piece of a tool call. The first piece of each has its id and name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class Delta(Struct, frozen=True, omit_defaults=True):
    """One choice's new tokens and the text that they released. An echoed prompt has no `tokens`."""

    choice: int
    tokens: tuple[int, ...] = ()
    text: str = ""
    logprobs: tuple[Logprob, ...] = ()
    finish: FinishReason | None = None
    cached: int = 0  # with `finish`: how many of the prompt's tokens came from the prefix cache
    reasoning: str = ""  # it stands before `text`, and `text` before `calls`
    calls: tuple[CallDelta, ...] = ()
    stop_text: str | None = None  # with `finish`: the stop string that ended it
    prompt_tokens: int = 0  # with `finish`: the prompt's length, from an engine that learns it only then


class Output(Struct, frozen=True, omit_defaults=True, tag="output"):
    deltas: tuple[Delta, ...]
    last: bool = False  # every choice has finished
    result: MediaResult | None = None  # in a media task's last output. Earlier ones only show progress

    def token_counts(self) -> Counter[int]:
        """By choice. One whose draft was accepted has several deltas."""
        return Counter(delta.choice for delta in self.deltas for _ in delta.tokens)


class Failed(Struct, frozen=True, tag="failed"):
    code: ErrorCode
    message: str
    param: str | None = None  # the request's field at fault
    retry_after: float | None = None  # seconds, where the wait is known


class Event(Struct, frozen=True, array_like=True):
    task: str
    attempt: int
    index: int  # counts from 0 within an attempt, so that a gap shows
    body: Accepted | Output | Failed

    @property
    def final(self) -> bool:
        return isinstance(self.body, Failed) or (isinstance(self.body, Output) and self.body.last)


class TaskError(GpupoolError):
    """A `Failed` event as an exception."""

    def __init__(
        self, code: ErrorCode, message: str, param: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.failure = Failed(code, message, param, retry_after)
