"""Follows an accepted task to its end, and counts its tokens. It knows no wire format."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from gpupool.api.service import TaskStream
from gpupool.protocol.events import CallDelta, Delta, Output, TaskError
from gpupool.protocol.tasks import GenerateTask


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


def gather(deltas: Sequence[Delta]) -> Delta:
    """One choice's deltas as one, less the token ids. Each of its `calls` is whole."""
    pieces: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        for piece in delta.calls:
            pieces.setdefault(piece.index, []).append(piece)
    return Delta(
        deltas[-1].choice,
        text="".join(delta.text for delta in deltas),
        logprobs=tuple(logprob for delta in deltas for logprob in delta.logprobs),
        finish=deltas[-1].finish,
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=tuple(
            CallDelta(index, call[0].id, call[0].name, "".join(piece.arguments for piece in call))
            for index, call in pieces.items()
        ),
        stop_text=deltas[-1].stop_text,
    )


class Generation:
    def __init__(self, task: GenerateTask, stream: TaskStream) -> None:
        self.task = task
        self.stream = stream
        self.choices = len(task.prompts) * task.n
        self._generated: Counter[int] = Counter()  # by choice, as are the next two
        self._reasoned: Counter[int] = Counter()  # the tokens up to the last that released reasoning
        self._cached: dict[int, int] = {}  # once it has finished
        self._lengths = [len(prompt) for prompt in stream.accepted.prompts]

    @property
    def finished(self) -> bool:
        return len(self._cached) == self.choices

    async def outputs(self) -> AsyncIterator[Output]:
        """Raises `TaskError` unless every choice finishes: half an answer never passes for a whole."""
        async for output in self.stream:
            for delta in output.deltas:
                self._generated[delta.choice] += len(delta.tokens)
                if delta.reasoning:
                    self._reasoned[delta.choice] = self._generated[delta.choice]
                if delta.finish:
                    self._cached[delta.choice] = delta.cached
                if delta.prompt_tokens:
                    self._lengths[delta.choice // self.task.n] = delta.prompt_tokens
            yield output
        if not self.finished:
            raise TaskError("unavailable", "The answer broke off before its end. Send the request again.")

    async def collect(self) -> list[Delta]:
        """Waits for the end, and gives each choice as one delta."""
        parts: list[list[Delta]] = [[] for _ in range(self.choices)]
        async for output in self.outputs():
            for delta in output.deltas:
                parts[delta.choice].append(delta)
        return [gather(deltas) for deltas in parts]

    def usage(self) -> Usage:
        """Once finished. A prompt counts once, and as cached only as far as all its choices found it so."""
        n, lengths = self.task.n, self._lengths
        cached = sum(
            min(length, *(self._cached[p * n + i] for i in range(n))) for p, length in enumerate(lengths)
        )
        return Usage(sum(lengths), self._generated.total(), cached, self._reasoned.total())
