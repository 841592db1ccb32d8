"""The Python methods of a language model, written once over `submit` and `cancel`."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from msgspec.structs import asdict

from gpupool.engines.base import BaseEngine
from gpupool.engines.generation import GenerationConfig, GenerationResult, LLMBackend
from gpupool.engines.inference import event_body, read_events, run_job
from gpupool.protocol.events import Event, Output, TaskError
from gpupool.protocol.jobs import llm_result, llm_task
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import ModelType
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.tasks import GenerateTask

Messages = Sequence[Mapping[str, Any]]


class LLMBaseEngine(BaseEngine):
    """A backend adds `load_model`, `unload_model`, `submit` and `cancel`. Failures are `TaskError`s."""

    backend_type: LLMBackend
    job_type: ClassVar[ModelType] = "llm"  # whose params `inference` takes

    @classmethod
    def why_unavailable(cls) -> str | None:
        """What this machine lacks for it, beside the modules that it imports."""
        return None

    def inference(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return run_job(self, self.job_type, params)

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
        model = self.config.get("model_id") or type(self).__name__
        return llm_task(params, uuid.uuid4().hex, "", Limits(), model)

    async def _generate(self, task: GenerateTask) -> GenerationResult:
        result = llm_result(*read_events([event async for event in self._events(task)]))
        return GenerationResult(
            result.response,
            **asdict(result.usage),
            finish_reason=result.finish_reason,
            reasoning=result.reasoning,
        )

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
    body = event_body(event)
    return "".join(delta.text for delta in body.deltas) if isinstance(body, Output) else ""
