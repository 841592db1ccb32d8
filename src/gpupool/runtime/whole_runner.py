"""The fall-back for any other causal model: `transformers.generate` with our sampler, a request at a time."""

import math
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import torch
from transformers import GenerationConfig

from gpupool.runtime.device import memory_errors, return_memory
from gpupool.runtime.request import Progress, Request
from gpupool.runtime.runner import OUT_OF_MEMORY, RunnerInfo, RunnerStats
from gpupool.runtime.sampler import sample, score
from gpupool.runtime.scheduler import SCORED_ROWS
from gpupool.runtime.sequence import Sequence


class _Answer:
    """One call of `generate`. It has a thread of its own, since it cannot pause between tokens."""

    def __init__(self, request: Request, model: Any, thread: ThreadPoolExecutor) -> None:
        self.sequence = Sequence(request)
        self.stopping = threading.Event()  # after the token in hand
        self.progress: SimpleQueue[Progress | None] = SimpleQueue()  # at most max_tokens items, then None
        self._ended = False
        self.future: Future[None] = thread.submit(self._run, model)
        self.future.add_done_callback(lambda _: self.progress.put(None))

    def _run(self, model: Any) -> None:
        try:
            self._generate(model)
            if self._ended or self.stopping.is_set():
                return
            cause = "The model broke off its answer."
        except torch.OutOfMemoryError:
            cause = OUT_OF_MEMORY
        except torch.AcceleratorError:  # every later call to that card would fail too
            raise
        except Exception as error:  # noqa: BLE001 (a model's own code may raise anything)
            cause = f"The model failed: {error!r}"
        return_memory()  # only now, since a traceback holds the answer's tensors
        self.progress.put(Progress(self.sequence.request.id, error=cause))

    @torch.inference_mode()
    @memory_errors()
    def _generate(self, model: Any) -> None:
        sequence, request = self.sequence, self.sequence.request
        ids = torch.tensor([sequence.tokens], device=model.device)
        inputs = request.inputs()
        if request.score_prompt:
            logits = model(ids, use_cache=False, **inputs).logits[0, :-1]
            for start in range(0, len(logits), SCORED_ROWS):
                known = sequence.tokens[start + 1 : start + 1 + SCORED_ROWS].tolist()
                rows = logits[start : start + SCORED_ROWS].float()
                sequence.prompt_scores += score(rows, known, [request.logprobs or 0] * len(known))
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max(request.max_tokens - len(request.generated), 1),
            logits_processor=[self._choose],
            stopping_criteria=[self._should_stop],
            **inputs,
        )

    def _choose(self, _: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Leaves `generate` no choice but our sampler's."""
        [progress] = sample(logits.float(), [self.sequence])
        self._ended = bool(progress.finish or progress.error)
        self.progress.put(progress)
        forced = torch.full_like(logits, -math.inf)
        forced[0, self.sequence.tokens[-1]] = 0
        return forced

    def _should_stop(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([self._ended or self.stopping.is_set()], device=ids.device)


class WholeRunner:
    def __init__(self, info: RunnerInfo, model: Any, threads: int, resources: ExitStack) -> None:
        self.info = info
        self._model = model
        model.generation_config = GenerationConfig()  # the model's own would add penalties and stop tokens
        self._thread = ThreadPoolExecutor(1, "generate", torch.set_num_threads, (threads,))
        self._resources = resources
        self._waiting: deque[Request] = deque()
        self._answer: _Answer | None = None
        self._prompt_tokens = 0

    @property
    def stats(self) -> RunnerStats:
        running = int(self._answer is not None)
        return RunnerStats(running=running, waiting=len(self._waiting), cache_misses=self._prompt_tokens)

    @property
    def busy(self) -> bool:
        return bool(self._answer or self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request_id: int) -> None:
        self._waiting = deque(request for request in self._waiting if request.id != request_id)
        if self._answer and self._answer.sequence.request.id == request_id:
            self._answer.stopping.set()
            self._answer = None

    def launch(self) -> None:
        if not self._waiting:
            return
        request = min(self._waiting, key=lambda request: request.background)
        if not self._answer:
            self._waiting.remove(request)
            self._prompt_tokens += len(request.prompt)
            self._answer = _Answer(request, self._model, self._thread)
        elif self._answer.sequence.request.background and not request.background:
            self._answer.stopping.set()

    def collect(self) -> list[Progress]:
        if not (answer := self._answer):
            return []
        progress = answer.progress.get()
        if progress is None:  # it has stepped aside, unless this raises
            answer.future.result()
            sequence, self._answer = answer.sequence, None
            self._waiting.appendleft(
                replace(sequence.request, generated=sequence.generated, score_prompt=False)
            )
            return []
        if progress.finish or progress.error:
            self._answer = None
        return [progress]

    def close(self) -> None:
        if self._answer:
            self.cancel(self._answer.sequence.request.id)
        self._thread.shutdown(cancel_futures=True)
        del self._model
        self._resources.close()
