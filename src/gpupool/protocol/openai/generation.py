"""The fields that chat and text completion requests share. Null always means absent."""

from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct

from gpupool.protocol.conversation import ANY_OBJECT, schema_text
from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.tasks import GenerateTask, Prompt, Sampling

T = TypeVar("T")

_INT64_MAX = 2**63 - 1
_INT32_MAX = 2**31 - 1

Count = Annotated[int, Meta(ge=0, le=_INT64_MAX)]
Positive = Annotated[int, Meta(ge=1, le=_INT64_MAX)]
TokenId = Annotated[int, Meta(ge=0, le=_INT32_MAX)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]

# What clients write for a feature that they do not use. An empty object turns one on with its defaults.
_OFF: tuple[object, ...] = (None, False, "", [])
_OTHER_CONSTRAINTS = "constrained output other than through `response_format`"


def unsupported(param: str, feature: str) -> TaskError:
    return invalid(param, f"This server does not support {feature}. Send the request without `{param}`.")


def required(value: T | None, param: str) -> T:
    if value is None:
        raise invalid(param, f"`{param}` is required.")
    return value


def check_limit(limits: Limits, limit: str, amount: int, param: str, subject: str) -> None:
    if amount > getattr(limits, limit):
        raise invalid(param, limits.excess(limit, f"{subject} ({amount})"))


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class JsonSchema(Struct, frozen=True):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct, frozen=True):
    type: Annotated[str, Meta(max_length=64)] | None = None
    json_schema: JsonSchema | None = None

    def to_schema(self) -> str | None:
        if self.type in (None, "text"):
            return None
        if self.type == "json_object":
            return ANY_OBJECT
        if self.type != "json_schema":
            raise unsupported("response_format", f"the response format {self.type!r}")
        path = "response_format.json_schema"
        return schema_text(required(required(self.json_schema, path).schema, f"{path}.schema"))


class GenerationRequest(Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1, max_length=1024)]
    user: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Positive | None = None
    max_completion_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=_INT32_MAX)] | None = None
    min_p: _Share | None = None
    seed: Annotated[int, Meta(ge=-_INT64_MAX - 1, le=_INT64_MAX)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None  # logits stay finite
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: str | tuple[str, ...] | None = None
    ignore_eos: bool | None = None
    speculation: bool | None = None
    min_tokens: Count | None = None
    response_format: ResponseFormat | None = None

    # Read only to be refused: an answer that ignored one of these would not be the one asked for.
    structured_outputs: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    use_beam_search: Any = None
    stop_token_ids: Any = None
    bad_words: Any = None
    allowed_token_ids: Any = None
    prompt_logprobs: Any = None

    refused: ClassVar[dict[str, str]] = {
        "structured_outputs": _OTHER_CONSTRAINTS,
        "guided_json": _OTHER_CONSTRAINTS,
        "guided_regex": _OTHER_CONSTRAINTS,
        "guided_choice": _OTHER_CONSTRAINTS,
        "guided_grammar": _OTHER_CONSTRAINTS,
        "use_beam_search": "beam search",
        "stop_token_ids": "stopping at token ids",
        "bad_words": "banning words other than through `logit_bias`",
        "allowed_token_ids": _OTHER_CONSTRAINTS,
        "prompt_logprobs": "scoring a prompt other than through `echo` and `logprobs`",
    }

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _task(
        self,
        task_id: str,
        cache_salt: str,
        limits: Limits,
        *,
        prompts: tuple[Prompt, ...],
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool = False,
    ) -> GenerateTask:
        self._refuse_unsupported()
        if self.stream_options and not self.stream:
            raise invalid(
                "stream_options", "`stream_options` needs `stream: true`. Set that, or leave it out."
            )
        n = self.n or 1
        check_limit(limits, "max_n", n, "n", "`n`")
        check_limit(limits, "max_choices", len(prompts) * n, "n", "The number of prompts times `n`")
        return GenerateTask(
            id=task_id,
            model=self.model,
            prompts=prompts,
            sampling=self._sampling(self.max_completion_tokens or max_tokens, limits),
            n=n,
            logprobs=logprobs,
            echo=echo,
            cache_salt=cache_salt,
            max_image_pixels=limits.max_image_pixels,
            schema=self.response_format.to_schema() if self.response_format else None,
        )

    def _refuse_unsupported(self) -> None:
        for param, feature in self.refused.items():
            if getattr(self, param) not in _OFF:
                raise unsupported(param, feature)
        if self.min_tokens and not self.ignore_eos:
            raise unsupported("min_tokens", "a minimum length other than through `ignore_eos`")

    def _sampling(self, max_tokens: int | None, limits: Limits) -> Sampling:
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        check_limit(limits, "max_stop_strings", len(stop), "stop", "The number of `stop` strings")
        longest = max(map(len, stop), default=0)
        check_limit(limits, "max_stop_length", longest, "stop", "The length of a `stop` string")
        bias = self.logit_bias or {}
        check_limit(limits, "max_logit_bias", len(bias), "logit_bias", "The number of `logit_bias` entries")
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            seed=self.seed,
            top_p=self.top_p or 1.0,
            top_k=1 if self.top_p == 0 else max(self.top_k or 0, 0),  # the smallest nucleus is one token
            min_p=self.min_p or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            repetition_penalty=self.repetition_penalty or 1.0,
            logit_bias=bias,
            stop=tuple(filter(None, stop)),
            ignore_eos=bool(self.ignore_eos),
            speculation=self.speculation is not False,
        )
