"""Renders a conversation with the model's own template, reshaping it until the template drops nothing."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace
from transformers import PreTrainedTokenizerBase

from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import Message, ToolCall

Conversation = Sequence[Message]

_MARKER = re.compile(r"marker\d+x")


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def render(self, messages: Conversation) -> str:
        """The prompt that asks for the assistant's next turn.

        Templates refuse some shapes of conversation and silently skip parts of others. So each shape is
        first tried with markers in place of its texts, which a template may rightly trim or rewrite.
        """
        refusal = None
        for shape in _shapes(messages):
            outline, markers = _outline(shape)
            try:
                shown = _MARKER.findall(self._apply(outline))
            except TaskError as error:
                refusal = error
                continue
            if markers.issubset(shown):
                return self._apply(shape)
        raise refusal or TaskError(
            "invalid_request",
            "The model's chat template would leave out part of this conversation. "
            "Send it as one user message, or write the prompt yourself and use /v1/completions.",
            "messages",
        )

    def _apply(self, messages: Conversation) -> str:
        turns = [_turn(message) for message in messages]
        try:  # transformers renders in Jinja's immutable sandbox
            return str(self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())
            message = f"The model's chat template refused these messages: {cause}"
            raise TaskError("invalid_request", message, "messages") from error


def _shapes(messages: Conversation) -> Iterator[Conversation]:
    """Ways to say the same thing, the least changed first."""
    tried: list[Conversation] = []
    gathered = _gather_system(messages)
    for tools in (gathered, _tools_as_text(gathered)):
        for system in (tools, _system_as_user(tools)):
            for shape in (system, _alternate(system)):
                if shape not in tried:
                    tried.append(shape)
                    yield shape


def _join(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _gather_system(messages: Conversation) -> Conversation:
    system = [message.content for message in messages if message.role == "system"]
    rest = [message for message in messages if message.role != "system"]
    return [Message("system", _join(*system)), *rest] if system else rest


def _tools_as_text(messages: Conversation) -> Conversation:
    names = {call.id: call.name for message in messages for call in message.tool_calls}

    def as_text(message: Message) -> Message:
        if message.role == "tool":
            name = names.get(message.tool_call_id or "") or message.name or "the tool"
            return Message("user", f"Result of {name}: {message.content}")
        calls = (f"Tool call: {call.name}({call.arguments})" for call in message.tool_calls)
        return replace(message, content=_join(message.content, *calls), tool_calls=())

    return [as_text(message) for message in messages]


def _system_as_user(messages: Conversation) -> Conversation:
    first, *rest = messages
    if first.role != "system":
        return messages
    if rest and rest[0].role == "user":
        return [replace(rest[0], content=_join(first.content, rest[0].content)), *rest[1:]]
    return [Message("user", first.content), *rest]


def _alternate(messages: Conversation) -> Conversation:
    """The user speaks first, and nobody speaks twice in a row."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "assistant" and (not turns or turns[-1].role == "system"):
            turns.append(Message("user", ""))
        if role == "tool":  # each answers its own call
            turns += run
        else:
            calls = tuple(call for message in run for call in message.tool_calls)
            content = _join(*(message.content for message in run))
            turns.append(replace(run[0], content=content, tool_calls=calls))
    return turns


def _outline(messages: Conversation) -> tuple[Conversation, set[str]]:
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

    outline = [
        replace(message, content=mark(message.content), tool_calls=tuple(map(mark_call, message.tool_calls)))
        for message in messages
    ]
    return outline, markers


def _arguments(call: ToolCall) -> dict[str, Any] | str:
    """Templates expect an object. Anything else stays the text that the model wrote."""
    try:
        parsed = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments
    return parsed if isinstance(parsed, dict) else call.arguments


def _turn(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
        for call in message.tool_calls
    ]
    optional = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": calls}
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}
