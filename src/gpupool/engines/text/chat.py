"""Renders a conversation with the model's own template, reshaping it until the template drops nothing."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from transformers import PreTrainedTokenizerBase

from gpupool.engines.text.dialects import find_dialect, find_thinking
from gpupool.engines.text.shapes import Conversation, Shape, describe, shapes
from gpupool.errors import one_line
from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import Message, Picture, Tool, ToolCall

_MARKER = re.compile(r"marker\d+x")


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.chat_template
        if isinstance(source, dict):  # transformers chooses in the same way
            source = source.get("tool_use") or source.get("default", "")
        self.dialect = find_dialect(source)
        self.thinking = find_thinking(source, tokenizer.get_added_vocab())

    def render(
        self,
        messages: Conversation,
        tools: Sequence[Tool] = (),
        thinking: bool | None = None,
        prefill: str = "",
    ) -> str:
        """The prompt that asks for the assistant's next turn, or for the rest of it after `prefill`."""
        prompt, marks = self._render(messages, tools, thinking), self.thinking
        if prefill and marks and prompt.rstrip().endswith(marks.start):
            if prefill.startswith(marks.start):
                return prompt.rstrip() + prefill.removeprefix(marks.start)
            prompt += f"{marks.end}\n\n"
        return prompt + prefill

    def _render(self, messages: Conversation, tools: Sequence[Tool], thinking: bool | None) -> str:
        """Templates refuse some shapes of conversation and silently skip parts of others.

        So each shape is first tried with markers in place of its texts, which a template may rightly trim
        or rewrite.
        """
        refusal = None
        has_pictures = any(message.pictures for message in messages)
        for shape in shapes(messages, tools, self.dialect):
            outline, markers = _outline(shape)
            for in_parts in (has_pictures, not has_pictures):  # vision templates may take no plain string
                try:
                    shown = _MARKER.findall(self._apply(outline, thinking, in_parts))
                except TaskError as error:
                    refusal = error if in_parts == has_pictures else refusal
                    continue
                if markers.issubset(shown):
                    return self._apply(shape, thinking, in_parts)
        raise refusal or TaskError(
            "invalid_request",
            "The model's chat template would leave out part of this conversation. "
            "Send it as one user message, or write the prompt yourself and use /v1/completions.",
            "messages",
        )

    def _apply(self, shape: Shape, thinking: bool | None, in_parts: bool) -> str:
        turns = [self._turn(message, in_parts) for message in shape.messages]
        extras: dict[str, Any] = (
            {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        )
        if shape.tools:
            extras["tools"] = [{"type": "function", "function": describe(tool)} for tool in shape.tools]
        try:  # transformers renders in Jinja's immutable sandbox
            return str(
                self._tokenizer.apply_chat_template(
                    turns, add_generation_prompt=True, tokenize=False, **extras
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = one_line(error)
            message = f"The model's chat template refused these messages: {cause}"
            raise TaskError("invalid_request", message, "messages") from error

    def _turn(self, message: Message, in_parts: bool) -> dict[str, Any]:
        calls = [
            {
                "id": self._id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call)},
            }
            for call in message.tool_calls
        ]
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id and self._id(message.tool_call_id),
            "tool_calls": calls,
            "reasoning_content": message.reasoning,
        }
        present = {key: value for key, value in optional.items() if value}
        content = _parts(message) if in_parts or message.pictures else message.content
        return {"role": message.role, "content": content, **present}

    def _id(self, call_id: str) -> str:
        is_short = self.dialect and self.dialect.short_ids
        return hashlib.sha256(call_id.encode()).hexdigest()[:9] if is_short else call_id


def _parts(message: Message) -> list[dict[str, str]]:
    parts, start = [], 0
    for picture in message.pictures:
        parts += [{"type": "text", "text": message.content[start : picture.at]}, {"type": "image"}]
        start = picture.at
    parts.append({"type": "text", "text": message.content[start:]})
    return [part for part in parts if part.get("text") != ""] or parts


def _outline(shape: Shape) -> tuple[Shape, set[str]]:
    """The conversation with a distinct marker for each text, and those markers."""
    markers: set[str] = set()

    def mark(text: str) -> str:
        if not text:
            return text
        markers.add(marker := f"marker{len(markers)}x")
        return marker

    def mark_call(call: ToolCall) -> ToolCall:
        arguments = mark(call.arguments)
        if isinstance(_arguments(call), dict):
            arguments = json.dumps({"value": arguments})
        return ToolCall(call.id, mark(call.name), arguments)

    messages = [
        replace(
            message,
            content=mark(message.content),
            tool_calls=tuple(map(mark_call, message.tool_calls)),
            pictures=(Picture(b"", 0),) * len(message.pictures),
        )
        for message in shape.messages
    ]
    tools = [replace(tool, name=mark(tool.name), description=mark(tool.description)) for tool in shape.tools]
    return Shape(messages, tools), markers


def _arguments(call: ToolCall) -> dict[str, Any] | str:
    """Templates expect an object. Anything else stays the text that the model wrote."""
    try:
        parsed = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments
    return parsed if isinstance(parsed, dict) else call.arguments
