"""What OpenAI's chat and text completions share: the object around the choices, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from gpupool.api.errors import error_body
from gpupool.api.generation import Generation
from gpupool.api.service import provenance
from gpupool.protocol.events import Delta, Output

Json = dict[str, object]

_DONE = b"data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def escape_separators(data: bytes) -> bytes:
    """JSON leaves these characters bare, but clients that use `str.splitlines` break lines at them."""
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def _event(content: object) -> bytes:
    return b"data: %b\n\n" % escape_separators(msgspec.json.encode(content))


class Envelope(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, *, include_usage: bool) -> None:
        self._generation = generation
        self._task = generation.task
        self._include_usage = include_usage
        self._head: Json = {
            "id": f"{self.id_prefix}-{self._task.id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": self._task.model,
            "system_fingerprint": generation.stream.accepted.fingerprint,
        }
        if include_usage:
            self._head["usage"] = None

    @abstractmethod
    def _whole_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, delta: Delta) -> list[Json]:
        """Each travels in a chunk of its own: many clients read only `choices[0]`."""

    def whole(self, choices: Sequence[Delta]) -> Json:
        body = {"object": self.whole_object, "choices": [self._whole_choice(choice) for choice in choices]}
        return self._head | body | self._summary()

    def opening(self) -> bytes:
        return b""

    def events(self, output: Output) -> bytes:
        choices = [choice for delta in output.deltas for choice in self._chunk_choices(delta)]
        return self._chunks(choices, last=self._generation.finished and not self._include_usage)

    def closing(self) -> bytes:
        if not self._include_usage:
            return _DONE
        return _event(self._head | {"choices": []} | self._summary()) + _DONE

    def failure(self, error: Exception) -> bytes:
        return _event(error_body(error))

    def _chunks(self, choices: list[Json], *, last: bool = False) -> bytes:
        chunks = [{**self._head, "choices": (choice,)} for choice in choices]
        if last and chunks:
            chunks[-1]["gpupool"] = provenance(self._generation.stream)
        return b"".join(map(_event, chunks))

    def _summary(self) -> Json:
        return {"usage": self._usage(), "gpupool": provenance(self._generation.stream)}

    def _usage(self) -> Json:
        usage = self._generation.usage()
        counts: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if usage.reasoning_tokens:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return counts
