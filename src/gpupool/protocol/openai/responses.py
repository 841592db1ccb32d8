"""The body of `/v1/responses`."""

from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from gpupool.protocol.conversation import ANY_OBJECT, offer_tools, schema_text
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import GenerationRequest, Positive, required, unsupported
from gpupool.protocol.openai.responses_input import InputItem, to_messages
from gpupool.protocol.openai.responses_tools import Kind, ResponsesTool, function_name, offers
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Tools


class ResponsesToolChoice(Struct, frozen=True, omit_defaults=True):
    type: Kind
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: tuple[ResponsesTool, ...] | None = None


class TextFormat(Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def to_schema(self) -> str | None:
        if self.type == "json_schema":
            return schema_text(required(self.schema, "text.format.schema"))
        return ANY_OBJECT if self.type == "json_object" else None


class TextConfig(Struct, frozen=True):
    format: TextFormat | None = None


class Reasoning(Struct, frozen=True):
    effort: Kind | None = None


class ResponsesRequest(GenerationRequest, frozen=True, kw_only=True):
    """Items for the model to answer. Nothing is stored, so each request holds the whole conversation."""

    input: str | tuple[InputItem, ...] | None = None
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: tuple[ResponsesTool, ...] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    metadata: dict[str, str] | None = None
    include: tuple[str, ...] | None = None

    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    moderation: Any = None

    refused: ClassVar[dict[str, str]] = GenerationRequest.refused | {
        "previous_response_id": "stored responses: it is stateless, so `input` must hold every earlier item",
        "conversation": "stored conversations: it is stateless, so `input` must hold every earlier item",
        "prompt": "stored prompts",
        "background": "background responses",
        "moderation": "moderation",
    }

    @property
    def text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")

    def to_task(self, task_id: str, cache_salt: str, limits: Limits) -> GenerateTask:
        self._refuse_unsupported()  # first: a request that leans on stored items may have no `input`
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported("include", "log probabilities other than in chat completions")
        if not self.input:
            raise invalid("input", "`input` is required, and must not be empty.")
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += [Message("user", self.input)] if isinstance(self.input, str) else to_messages(self.input)
        prompts = (ChatPrompt(tuple(messages)),)
        task = replace(self, n=None)._task(
            task_id, cache_salt, limits, prompts=prompts, max_tokens=self.max_output_tokens, logprobs=None
        )
        effort = self.reasoning.effort if self.reasoning else None
        return replace(
            task,
            tools=self._tools(),
            schema=self.text_format.to_schema() or task.schema,
            thinking=effort != "none" if effort else None,
        )

    def _tools(self) -> Tools | None:
        tools = [offer.function for offer in offers(self.tools or (), "tools")]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if not isinstance(choice, ResponsesToolChoice):
            return offer_tools(tools, choice, parallel=parallel)
        if choice.type in ("function", "custom"):
            name = required(choice.name, "tool_choice.name")
            return offer_tools(tools, forced=function_name(name, choice.namespace))
        if choice.type != "allowed_tools":
            raise unsupported("tool_choice", f"tools of type {choice.type!r}")
        allowed = required(choice.tools, "tool_choice.tools")
        names = [offer.function.name for offer in offers(allowed, "tool_choice.tools")]
        return offer_tools(tools, choice.mode, allowed=names, parallel=parallel)
