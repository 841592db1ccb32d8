"""The body of `/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpupool.protocol.conversation import Part, from_data_uri, join_parts, with_prefill
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import (
    Count,
    GenerationRequest,
    Positive,
    check_limit,
    required,
    unsupported,
)
from gpupool.protocol.openai.tools import ChatTool, ChatToolChoice, chat_tools
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, ToolCall


class ImageUrl(Struct, frozen=True):
    url: str


class ContentPart(Struct, frozen=True):
    type: Annotated[str, Meta(max_length=64)]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def to_part(self, path: str) -> Part:
        if self.type == "image_url":
            image = required(self.image_url, f"{path}.image_url")
            return from_data_uri(image if isinstance(image, str) else image.url, f"{path}.image_url")
        if self.type not in ("text", "refusal"):
            raise unsupported(path, f"content parts of type {self.type!r}")
        return required(self.text if self.type == "text" else self.refusal, f"{path}.{self.type}")


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str | None = None

    def to_tool_call(self, call_id: str) -> ToolCall:
        return ToolCall(call_id, self.name, self.arguments or "{}")


class ChatToolCall(Struct, frozen=True):
    id: str
    function: FunctionCall


class ChatMessage(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | tuple[ContentPart, ...] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: tuple[ChatToolCall, ...] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def to_message(self, path: str) -> Message:
        text, pictures = join_parts(self._parts(f"{path}.content"))
        # The older function calls have no ids: a result is tied to its call by the function's name.
        if self.role == "assistant":
            calls = [call.function.to_tool_call(call.id) for call in self.tool_calls or ()]
            if self.function_call:
                calls.append(self.function_call.to_tool_call(self.function_call.name))
            text, reasoning = text or self.refusal or "", self.reasoning_content or self.reasoning or ""
            return Message("assistant", text, self.name, tuple(calls), reasoning=reasoning, pictures=pictures)
        if self.role == "tool" or self.role == "function":
            field = "tool_call_id" if self.role == "tool" else "name"
            if (call_id := getattr(self, field)) is None:
                raise invalid(f"{path}.{field}", f"`{path}.{field}` is required in a {self.role} message.")
            return Message("tool", text, self.name, tool_call_id=call_id, pictures=pictures)
        if self.content is None:
            raise invalid(f"{path}.content", f"`{path}.content` is required in a {self.role} message.")
        return Message("user" if self.role == "user" else "system", text, self.name, pictures=pictures)

    def _parts(self, path: str) -> list[Part]:
        if isinstance(self.content, tuple):
            return [part.to_part(f"{path}[{i}]") for i, part in enumerate(self.content)]
        return [self.content or ""]


class TemplateSwitches(Struct, frozen=True):
    """The two names under which templates let thinking be switched off."""

    enable_thinking: bool | None = None
    thinking: bool | None = None


class ChatRequest(GenerationRequest, frozen=True, kw_only=True):
    """A conversation for the model to answer."""

    messages: Annotated[tuple[ChatMessage, ...], Meta(min_length=1)]
    max_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    modalities: tuple[str, ...] | None = None
    tools: tuple[ChatTool, ...] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Meta(max_length=64)] | None = None
    chat_template_kwargs: TemplateSwitches | None = None
    continue_final_message: bool | None = None
    functions: list[Any] | None = None
    function_call: Literal["none", "auto"] | dict[str, Any] | None = None

    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None
    echo: Any = None

    refused: ClassVar[dict[str, str]] = GenerationRequest.refused | {
        "audio": "audio output",
        "web_search_options": "web search",
        "moderation": "moderation",
        "echo": "echoing a conversation",
    }

    def to_task(self, task_id: str, cache_salt: str, limits: Limits) -> GenerateTask:
        if (self.functions and self.function_call != "none") or isinstance(self.function_call, dict):
            raise unsupported("functions", "tool calling other than through `tools`")
        if set(self.modalities or ()) - {"text"}:
            raise unsupported("modalities", "audio or any other output but text")
        top = self.top_logprobs or 0
        if top and not self.logprobs:
            raise invalid("top_logprobs", "`top_logprobs` needs `logprobs: true`. Set that, or leave it out.")
        check_limit(limits, "max_top_logprobs", top, "top_logprobs", "`top_logprobs`")
        messages = tuple(message.to_message(f"messages[{i}]") for i, message in enumerate(self.messages))
        task = self._task(
            task_id,
            cache_salt,
            limits,
            prompts=(ChatPrompt(messages),),
            max_tokens=self.max_tokens,
            logprobs=top if self.logprobs else None,
        )
        tools = chat_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        task = replace(task, tools=tools, thinking=self._thinking())
        return with_prefill(task, messages) if self.continue_final_message else task

    def _thinking(self) -> bool | None:
        switches = self.chat_template_kwargs or TemplateSwitches()
        effort = self.reasoning_effort != "none" if self.reasoning_effort else None
        return next(
            (on for on in (switches.enable_thinking, switches.thinking, effort) if on is not None), None
        )
