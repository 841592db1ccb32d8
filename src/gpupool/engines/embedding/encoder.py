"""What embedding and reranking share: each input is measured, and then runs beside other requests' inputs."""

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic
from weakref import WeakKeyDictionary

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer

from gpupool.engines.embedding.batching import groups, share
from gpupool.engines.oneshot.model import OneShotModel, Run, T
from gpupool.errors import ModelError
from gpupool.protocol.events import TaskError
from gpupool.protocol.media import MediaResult

Input = tuple[str, ...]  # a text, or a query and a document

_MEASURED_CHARACTERS = 2**18  # of one request in one step, counted as if each input were the longest
_HEAD_CHARACTERS = 64  # for each token of the window. A longer text is past it, and is tokenised only so far
# Tokens in a step, and tokens whose cost is that of starting another pass.
_ON_CPU, _ON_CARD = (4096, 32), (32_768, 4096)
_UNCUT: Any = {"text": {"truncation": False, "verbose": False}}


class _Request:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = list(inputs)
        self.lengths = [0] * len(inputs)  # tokens, within the window
        self.outputs: dict[int, torch.Tensor] = {}
        by_size = sorted(range(len(inputs)), key=lambda index: -_characters(inputs[index]))
        self.unmeasured = deque(by_size)  # indexes, in both
        self.waiting: deque[int] = deque()


class Encoder(OneShotModel[T], Generic[T]):
    max_batch = 64

    def __init__(self, model: SentenceTransformer | CrossEncoder) -> None:
        if not isinstance(model[0], Transformer):
            raise ModelError(f"This model starts with a {type(model[0]).__name__}. Choose a transformer.")
        if not set(model.modalities) <= {"text", "message"}:
            raise ModelError(
                "This model also reads media, and would fetch a text that looks like a file's address. "
                "Choose one that reads only text."
            )
        self.context = model.max_seq_length or 0
        self._preprocess = model.preprocess
        self._prompt = model.prompts.get(model.default_prompt_name or "")
        self._step_tokens, self._slack = _ON_CPU if model.device.type == "cpu" else _ON_CARD
        self._requests: WeakKeyDictionary[Run[T], _Request] = WeakKeyDictionary()

    @abstractmethod
    def _inputs(self, task: T) -> Sequence[Input]:
        """Raises `TaskError` for a task that this model cannot do."""

    @abstractmethod
    def _check_length(self, task: T, index: int, size: str) -> None:
        """Raises `TaskError` unless that input, which is past the window, may be cut."""

    @abstractmethod
    def _forward(self, inputs: list[Any]) -> torch.Tensor:
        """One row for each input."""

    @abstractmethod
    def _result(self, task: T, rows: torch.Tensor, tokens: int) -> MediaResult: ...

    def step(self, runs: Sequence[Run[T]]) -> None:
        for run in runs:
            if run not in self._requests:
                with run.refusable():
                    self._requests[run] = _Request(self._inputs(run.task))
        self._measure([run for run in runs if not run.over and self._requests[run].unmeasured])
        runs = [run for run in runs if not run.over]
        self._encode([request for run in runs if not (request := self._requests[run]).unmeasured])
        for run in runs:
            with run.refusable():
                self._report(run, self._requests[run])

    def _report(self, run: Run[T], request: _Request) -> None:
        if len(request.outputs) < len(request.inputs):
            return run.show_progress()
        rows = torch.stack([request.outputs[index] for index in range(len(request.inputs))])
        if not rows.isfinite().all():
            raise TaskError("engine_error", "The model gave NaN or infinity. Set its dtype to float32.")
        run.finish(self._result(run.task, rows, sum(request.lengths)))

    def _measure(self, runs: Sequence[Run[T]]) -> None:
        """A request is refused before any of it is encoded. A large one is measured over several steps."""
        head = _HEAD_CHARACTERS * self.context
        chosen = [(run, index) for run in runs for index in _next_slice(self._requests[run], head)]
        heads = [tuple(text[:head] for text in self._requests[run].inputs[index]) for run, index in chosen]
        counts = [0] * len(heads)
        for group in groups([_characters(each) for each in heads], _MEASURED_CHARACTERS // 64):
            for place, count in zip(group, self._count([heads[place] for place in group]), strict=True):
                counts[place] = count
        for (run, index), start, count in zip(chosen, heads, counts, strict=True):
            request = self._requests[run]
            whole = start == request.inputs[index]
            with run.refusable():
                if count > self.context:
                    self._check_length(
                        run.task, index, f"{count} tokens" if whole else f"at least {count} tokens"
                    )
                elif not whole:
                    self._check_length(run.task, index, f"over {head} characters")
                elif not count:
                    raise TaskError(
                        "invalid_request", f"Text {index} is empty, which this model cannot read."
                    )
            request.inputs[index], request.lengths[index] = start, min(count, self.context)
            request.waiting.append(request.unmeasured.popleft())

    def _count(self, inputs: Sequence[Input]) -> list[int]:
        features = self._preprocess(_as_library(inputs), prompt=self._prompt, processing_kwargs=_UNCUT)
        counts: list[int] = features["attention_mask"].sum(dim=1).tolist()
        return counts

    def _encode(self, requests: Sequence[_Request]) -> None:
        queues = [map(request.lengths.__getitem__, request.waiting) for request in requests]
        chosen = [
            (request, request.waiting[place])
            for request, count in zip(requests, share(queues, self._step_tokens), strict=True)
            for place in range(count)
        ]
        rows: dict[int, torch.Tensor] = {}
        for group in groups([request.lengths[index] for request, index in chosen], self._slack):
            inputs = [request.inputs[index] for request, index in map(chosen.__getitem__, group)]
            rows |= zip(group, self._forward(_as_library(inputs)).float().cpu(), strict=True)
        for place, (request, _) in enumerate(chosen):  # only now, so that a failed pass loses nothing
            request.outputs[request.waiting.popleft()] = rows[place]


def _next_slice(request: _Request, head: int) -> list[int]:
    longest = sum(min(len(text), head) for text in request.inputs[request.unmeasured[0]])
    return list(request.unmeasured)[: _MEASURED_CHARACTERS // (longest + 1) + 1]


def _characters(texts: Input) -> int:
    return sum(map(len, texts))


def _as_library(inputs: Sequence[Input]) -> list[Any]:
    return [texts[0] if len(texts) == 1 else texts for texts in inputs]
