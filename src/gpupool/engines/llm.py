"""The Python methods of a language model, written once over `submit` and `cancel`."""

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from queue import SimpleQueue
from typing import Any

from gpupool.config import DEFAULT_ENGINE_CONFIGS
from gpupool.engines.base import BaseEngine
from gpupool.engines.generation import GenerationConfig, GenerationResult, LLMBackend
from gpupool.protocol.events import Accepted, Event, Failed, Output, TaskError
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.openai.decoding import decode, invalid
from gpupool.protocol.tasks import GenerateTask

Messages = Sequence[Mapping[str, Any]]

_PARAMS = (
    *("messages", "model", "max_tokens", "temperature", "top_p", "top_k", "min_p", "stop", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "ignore_eos"),
)


class LLMBaseEngine(BaseEngine):
    """A backend adds `load_model`, `unload_model`, `submit` and `cancel`. Failures are `TaskError`s."""

    backend_type: LLMBackend

    def inference(self, params: Mapping[str, Any]) -> dict[str, Any]:
        task = self._task(params)
        arrivals: SimpleQueue[Sequence[Event]] = SimpleQueue()
        events: list[Event] = []
        self.submit(task, arrivals.put)
        try:
            while not (events and events[-1].final):
                events += arrivals.get()
        finally:
            self.cancel(task.id)  # on Ctrl-C
        result = _result(events)
        counts = ("prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens")
        return {
            "response": result.text,
            "finish_reason": result.finish_reason,
            "usage": {count: getattr(result, count) for count in counts},
        }

    async def generate_async(
        self, messages: Messages, config: GenerationConfig | None = None
    ) -> GenerationResult:
        return await self._generate(self._task(_params(messages, config)))

    async def batch_generate(
        self, batch_messages: Sequence[Messages], config: GenerationConfig | None = None
    ) -> list[GenerationResult]:
        """One result for each conversation, in order. If one fails, the rest are cancelled."""
        tasks = [self._task(_params(messages, config)) for messages in batch_messages]
        try:
            async with asyncio.TaskGroup() as group:
                answers = [group.create_task(self._generate(task)) for task in tasks]
        except* TaskError as failures:
            raise failures.exceptions[0] from None
        return [answer.result() for answer in answers]

    async def stream_generate(
        self, messages: Messages, config: GenerationConfig | None = None
    ) -> AsyncGenerator[str, None]:
        """The answer's text, piece by piece. Leaving the loop cancels the rest."""
        async with aclosing(self._events(self._task(_params(messages, config)))) as events:
            async for event in events:
                if text := _text(event):
                    yield text

    def get_backend_info(self) -> dict[str, Any]:
        return {
            "backend": self.backend_type.value,
            "model_id": self.config.get("model_id"),
            "loaded": self.loaded,
            "supports_streaming": self.supports_streaming(),
            "supports_prefix_caching": self.supports_prefix_caching(),
            "supports_batch_inference": self.supports_batch_inference(),
        }

    def get_cache_stats(self) -> dict[str, float]:
        """Prompt tokens that came from the prefix cache, and those that were computed."""
        hits, misses = self._cache_counts()
        return {"hits": hits, "misses": misses, "hit_rate": hits / (hits + misses) if hits else 0.0}

    def supports_streaming(self) -> bool:
        return True

    def supports_prefix_caching(self) -> bool:
        return False

    def supports_batch_inference(self) -> bool:
        """Whether requests that run at once share their steps."""
        return False

    def _cache_counts(self) -> tuple[int, int]:
        return 0, 0

    def _task(self, params: Mapping[str, Any]) -> GenerateTask:
        """Params are read as the chat route reads a body, but with the defaults of a job."""
        if not isinstance(params, Mapping):
            raise invalid(None, f"Give the params as a dict with `messages`, not a {type(params).__name__}.")
        for key in params.keys() - _PARAMS:
            raise invalid(key, f"{key!r} is not a param of an llm job. They are: {', '.join(_PARAMS)}.")
        defaults = {
            "model": self.config.get("model_id") or type(self).__name__,
            "max_tokens": self.config.get("max_new_tokens")
            or DEFAULT_ENGINE_CONFIGS["llm"]["max_new_tokens"],
            "top_p": GenerationConfig.top_p,
            "top_k": GenerationConfig.top_k,
        }
        try:
            body = json.dumps(defaults | {key: value for key, value in params.items() if value is not None})
        except (TypeError, ValueError) as error:
            raise invalid(None, f"Params may hold only what JSON can: {error}.") from error
        limits = Limits()
        return decode(body.encode(), ChatRequest, limits).to_task(uuid.uuid4().hex, "", limits)

    async def _generate(self, task: GenerateTask) -> GenerationResult:
        return _result([event async for event in self._events(task)])

    async def _events(self, task: GenerateTask) -> AsyncGenerator[Event, None]:
        loop = asyncio.get_running_loop()
        arrivals: asyncio.Queue[Event] = asyncio.Queue()  # bounded by the token cap

        def sink(events: Sequence[Event]) -> None:
            for event in events:
                loop.call_soon_threadsafe(arrivals.put_nowait, event)

        self.submit(task, sink)
        try:
            while True:
                yield (event := await arrivals.get())
                if event.final:
                    return
        finally:
            self.cancel(task.id)


def _params(messages: Messages, config: GenerationConfig | None) -> dict[str, Any]:
    config = config or GenerationConfig()
    if not isinstance(config, GenerationConfig):
        raise invalid(None, f"`config` must be a GenerationConfig, not a {type(config).__name__}.")
    return {
        "messages": messages,
        "max_tokens": config.max_tokens,
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "stop": config.stop_sequences,
        "seed": config.seed,
    }


def _text(event: Event) -> str:
    body = event.body
    if isinstance(body, Failed):
        raise TaskError(body.code, body.message, body.param)
    return "".join(delta.text for delta in body.deltas) if isinstance(body, Output) else ""


def _result(events: Sequence[Event]) -> GenerationResult:
    text = "".join(map(_text, events))
    accepted = events[0].body
    deltas = [delta for event in events if isinstance(event.body, Output) for delta in event.body.deltas]
    assert isinstance(accepted, Accepted)
    assert deltas[-1].finish is not None
    prompt, completion = len(accepted.prompts[0]), sum(len(delta.tokens) for delta in deltas)
    return GenerationResult(
        text, prompt, completion, prompt + completion, deltas[-1].cached, deltas[-1].finish
    )
