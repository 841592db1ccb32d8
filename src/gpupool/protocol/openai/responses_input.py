"""The input items of `/v1/responses`, as a task's messages."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from gpupool.protocol.conversation import Part, from_data_uri, join_parts
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import required, unsupported
from gpupool.protocol.openai.responses_tools import Kind, custom_arguments, function_name
from gpupool.protocol.tasks import Message, ToolCall

_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class InputPart(Struct, frozen=True):
    type: Kind
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None

    def to_part(self, path: str) -> Part:
        if self.type == "input_image":
            return from_data_uri(required(self.image_url, f"{path}.image_url"), f"{path}.image_url")
        if self.type == "refusal":
            return required(self.refusal, f"{path}.refusal")
        if self.type not in _TEXTS:
            raise unsupported(path, f"content parts of type {self.type!r}")
        return required(self.text, f"{path}.text")


Content = str | tuple[InputPart, ...]


def _parts(content: Content | None, path: str) -> list[Part]:
    if isinstance(content := required(content, path), str):
        return [content]
    return [part.to_part(f"{path}[{i}]") for i, part in enumerate(content)]


class InputItem(Struct, frozen=True):
    type: Kind | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: Content | dict[str, Any] | None = None


class _Answer:
    """The items that one turn of the model gave: templates want them as one message."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.thoughts: list[Part] = []
        self.calls: list[ToolCall] = []

    def messages(self) -> list[Message]:
        if not (self.parts or self.thoughts or self.calls):
            return []
        text, pictures = join_parts(self.parts)
        reasoning, _ = join_parts(self.thoughts)
        return [Message("assistant", text, None, tuple(self.calls), reasoning=reasoning, pictures=pictures)]


def to_messages(items: Sequence[InputItem]) -> list[Message]:
    messages: list[Message] = []
    answer = _Answer()
    for i, item in enumerate(items):
        path = f"input[{i}]"
        if item.type == "reasoning":
            answer.thoughts += _parts(item.content or item.summary or (), f"{path}.content")
        elif item.type in ("function_call", "custom_tool_call"):
            answer.calls.append(_call(item, path))
        elif item.type in (None, "message") and item.role == "assistant":
            answer.parts += _parts(item.content, f"{path}.content")
        else:
            messages += [*answer.messages(), _message(item, path)]
            answer = _Answer()
    return messages + answer.messages()


def _call(item: InputItem, path: str) -> ToolCall:
    if isinstance(item.arguments, dict):
        raise invalid(f"{path}.arguments", f"`{path}.arguments` must be a string of JSON.")
    call_id, name = required(item.call_id, f"{path}.call_id"), required(item.name, f"{path}.name")
    arguments = custom_arguments(item.input or "") if item.type == "custom_tool_call" else item.arguments
    return ToolCall(call_id, function_name(name, item.namespace), arguments or "{}")


def _message(item: InputItem, path: str) -> Message:
    if item.type in ("function_call_output", "custom_tool_call_output"):
        if isinstance(item.output, dict):
            raise invalid(f"{path}.output", f"`{path}.output` must be a string or a list of parts.")
        text, pictures = join_parts(_parts(item.output, f"{path}.output"))
        return Message(
            "tool", text, tool_call_id=required(item.call_id, f"{path}.call_id"), pictures=pictures
        )
    if item.type == "item_reference":
        raise invalid(path, f"This server stores no responses. Send the whole item in place of `{path}`.")
    if item.type not in (None, "message"):
        raise unsupported(path, f"input items of type {item.type!r}")
    role = required(item.role, f"{path}.role")
    text, pictures = join_parts(_parts(item.content, f"{path}.content"))
    return Message("user" if role == "user" else "system", text, pictures=pictures)
