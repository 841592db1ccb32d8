"""The body of `/v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import Count, GenerationRequest, Positive, check_limit, unsupported
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, ToolCall


class ContentPart(Struct, frozen=True):
    type: Annotated[str, Meta(max_length=64)]
    text: str | None = None
    refusal: str | None = None

    def to_text(self, path: str) -> str:
        if self.type not in ("text", "refusal"):
            raise unsupported(path, f"content parts of type {self.type!r}")
        text = self.text if self.type == "text" else self.refusal
        if text is None:
            raise invalid(f"{path}.{self.type}", f"`{path}.{self.type}` is required.")
        return text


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

    def to_message(self, path: str) -> Message:
        text = self._text(f"{path}.content")
        # The older function calls have no ids: a result is tied to its call by the function's name.
        if self.role == "assistant":
            calls = [call.function.to_tool_call(call.id) for call in self.tool_calls or ()]
            if self.function_call:
                calls.append(self.function_call.to_tool_call(self.function_call.name))
            return Message("assistant", text or self.refusal or "", self.name, tuple(calls))
        if self.role == "tool" or self.role == "function":
            field = "tool_call_id" if self.role == "tool" else "name"
            if (call_id := getattr(self, field)) is None:
                raise invalid(f"{path}.{field}", f"`{path}.{field}` is required in a {self.role} message.")
            return Message("tool", text or "", self.name, tool_call_id=call_id)
        if text is None:
            raise invalid(f"{path}.content", f"`{path}.content` is required in a {self.role} message.")
        return Message("user" if self.role == "user" else "system", text, self.name)

    def _text(self, path: str) -> str | None:
        if isinstance(self.content, tuple):
            return "\n".join(part.to_text(f"{path}[{i}]") for i, part in enumerate(self.content))
        return self.content


class ChatRequest(GenerationRequest, frozen=True, kw_only=True):
    """A conversation for the model to answer."""

    messages: Annotated[tuple[ChatMessage, ...], Meta(min_length=1)]
    max_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    modalities: tuple[str, ...] | None = None
    tools: list[Any] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    functions: list[Any] | None = None
    function_call: Literal["none", "auto"] | dict[str, Any] | None = None

    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None
    echo: Any = None
    continue_final_message: Any = None

    refused: ClassVar[dict[str, str]] = GenerationRequest.refused | {
        "audio": "audio output",
        "web_search_options": "web search",
        "moderation": "moderation",
        "echo": "echoing a conversation",
        "continue_final_message": "continuing a message",
    }

    def to_task(self, task_id: str, cache_salt: str, limits: Limits) -> GenerateTask:
        self._refuse_tools("tools", "tool_choice")
        self._refuse_tools("functions", "function_call")
        if set(self.modalities or ()) - {"text"}:
            raise unsupported("modalities", "audio or any other output but text")
        top = self.top_logprobs or 0
        if top and not self.logprobs:
            raise invalid("top_logprobs", "`top_logprobs` needs `logprobs: true`. Set that, or leave it out.")
        check_limit(limits, "max_top_logprobs", top, "top_logprobs", "`top_logprobs`")
        messages = tuple(message.to_message(f"messages[{i}]") for i, message in enumerate(self.messages))
        return self._task(
            task_id,
            cache_salt,
            limits,
            prompts=(ChatPrompt(messages),),
            max_tokens=self.max_tokens,
            logprobs=top if self.logprobs else None,
        )

    def _refuse_tools(self, offer: str, choice: str) -> None:
        if getattr(self, offer) and getattr(self, choice) != "none":
            raise unsupported(offer, "tool calling")
        if getattr(self, choice) not in (None, "none", "auto"):
            raise unsupported(choice, "tool calling")
