"""The body of `/v1/completions`."""

from typing import Annotated, Any, ClassVar, cast

from msgspec import Meta

from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import (
    Count,
    GenerationRequest,
    Positive,
    TokenId,
    check_limit,
    unsupported,
)
from gpupool.protocol.tasks import GenerateTask, Prompt, TextPrompt, TokenPrompt

DEFAULT_MAX_TOKENS = 16

_TokenIds = Annotated[tuple[TokenId, ...], Meta(min_length=1)]


class CompletionRequest(GenerationRequest, frozen=True, kw_only=True):
    """Text or token ids for the model to continue."""

    prompt: str | Annotated[tuple[str | TokenId | _TokenIds, ...], Meta(min_length=1)]
    max_tokens: Count | None = None
    logprobs: Count | None = None
    echo: bool | None = None
    best_of: Positive | None = None

    suffix: Any = None

    refused: ClassVar[dict[str, str]] = GenerationRequest.refused | {"suffix": "filling in before a suffix"}

    def to_task(self, task_id: str, cache_salt: str, limits: Limits) -> GenerateTask:
        if (self.best_of or 1) > (self.n or 1):
            raise unsupported("best_of", "`best_of` above `n`")
        check_limit(limits, "max_top_logprobs", self.logprobs or 0, "logprobs", "`logprobs`")
        return self._task(
            task_id,
            cache_salt,
            limits,
            prompts=self._prompts(limits),
            max_tokens=DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens,
            logprobs=self.logprobs,
            echo=bool(self.echo),
        )

    def _prompts(self, limits: Limits) -> tuple[Prompt, ...]:
        if isinstance(self.prompt, str):
            return (TextPrompt(self.prompt),)
        kinds = set(map(type, self.prompt))
        if kinds == {int}:
            return (TokenPrompt(cast(tuple[int, ...], self.prompt)),)
        if int in kinds:
            raise invalid("prompt", "`prompt` mixes token ids with prompts. Give each prompt its own list.")
        check_limit(limits, "max_choices", len(self.prompt), "prompt", "The length of the `prompt` list")
        return tuple(
            TokenPrompt(item) if isinstance(item, tuple) else TextPrompt(cast(str, item))
            for item in self.prompt
        )
