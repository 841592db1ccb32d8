"""Ways to say the same conversation, for templates that refuse or skip some."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpupool.engines.text.dialects import HERMES, Dialect
from gpupool.protocol.tasks import Message, Picture, Tool, ToolCall

Conversation = Sequence[Message]

_TOOLS_PROMPT = """\
You can call tools. Each line here describes one, with the JSON schema of its arguments:
<tools>
{tools}
</tools>
To call a tool, reply in this form, once for each call:
{call}
The result will be sent to you. If no tool is needed, just answer."""
_AFTER_RESULTS = "If that is enough, now answer in plain words."  # or a small model makes its call again


class Shape(NamedTuple):
    messages: Conversation
    tools: Sequence[Tool] = ()  # for the template to describe


def shapes(messages: Conversation, tools: Sequence[Tool], dialect: Dialect | None) -> Iterator[Shape]:
    """The least changed first. `dialect` is the template's own."""
    tried: list[Shape] = []
    for turns, given in _tool_shapes(_join_opening(messages), tools, dialect):
        for system in (turns, (plain := with_one_system(turns)), _system_as_user(plain)):
            for shape in (Shape(system, given), Shape(_alternate(system), given)):
                if shape not in tried:
                    tried.append(shape)
                    yield shape


def with_one_system(messages: Conversation) -> Conversation:
    """Later system messages become the user's words, where they stand.

    Agents add one at many turns. Moved to the start, each would spoil the whole cached prefix.
    """
    turns: list[Message] = []
    joins = False
    for message in _join_opening(messages):
        is_late = bool(turns) and message.role == "system"
        turn = replace(message, role="user") if is_late else message
        if (is_late or joins) and turn.role == turns[-1].role == "user":
            turn = _join(turns.pop(), turn)
        turns.append(turn)
        joins = is_late
    return turns


def describe(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters)}


def _tool_shapes(messages: Conversation, tools: Sequence[Tool], dialect: Dialect | None) -> Iterator[Shape]:
    if dialect or not tools:
        yield Shape(messages, tools)
    if not tools:
        yield Shape(_tools_as_text(messages, None))
        return
    as_text = _tools_as_text(messages, dialect or HERMES)
    if dialect:
        yield Shape(as_text, tools)
    listed = "\n".join(json.dumps(describe(tool), ensure_ascii=False) for tool in tools)
    example = (dialect or HERMES).write([ToolCall("", "NAME", '{"ARGUMENT": VALUE}')])
    prompt = Message("system", _TOOLS_PROMPT.format(tools=listed, call=example))
    yield Shape(_join_opening(as_text, prompt))


def _join(first: Message, *rest: Message) -> Message:
    """One message in the role of the first."""
    texts, length = [], 0
    pictures: list[Picture] = []
    for message in (first, *rest):
        gap = "\n\n" if length and message.content else ""
        pictures += [Picture(picture.data, length + len(gap) + picture.at) for picture in message.pictures]
        texts.append(gap + message.content)
        length += len(texts[-1])
    calls = tuple(call for message in (first, *rest) for call in message.tool_calls)
    return replace(first, content="".join(texts), tool_calls=calls, pictures=tuple(pictures))


def _join_opening(messages: Conversation, *more: Message) -> Conversation:
    """The system messages at the start become one, with `more` at its end."""
    opening = list(itertools.takewhile(lambda message: message.role == "system", messages))
    system, rest = [*opening, *more], messages[len(opening) :]
    return [_join(Message("system", ""), *system), *rest] if system else list(rest)


def _tools_as_text(messages: Conversation, dialect: Dialect | None) -> Conversation:
    """A model imitates its earlier calls, so they have a dialect's form only where it may make more."""
    names = {call.id: call.name for message in messages for call in message.tool_calls}

    def as_text(message: Message) -> Message:
        if message.role == "tool":
            name = names.get(message.tool_call_id or "") or message.name
            label = (
                f"The tool {name or 'called'} returned: " if dialect else f"Result of {name or 'the tool'}: "
            )
            pictures = tuple(Picture(picture.data, len(label) + picture.at) for picture in message.pictures)
            return Message("user", label + message.content, pictures=pictures)
        if not (calls := message.tool_calls):
            return message
        texts = [dialect.write(calls)] if dialect else [f"Tool call: {c.name}({c.arguments})" for c in calls]
        return _join(replace(message, tool_calls=()), *(Message("assistant", text) for text in texts))

    turns: list[Message] = []
    for role, run in itertools.groupby(messages, key=lambda message: message.role):
        turns += map(as_text, run)
        if role == "tool" and dialect:
            turns[-1] = _join(turns[-1], Message("user", _AFTER_RESULTS))
    return turns


def _system_as_user(messages: Conversation) -> Conversation:
    first, *rest = messages
    if first.role != "system":
        return messages
    if rest and rest[0].role == "user":
        return [_join(replace(first, role="user", name=rest[0].name), rest[0]), *rest[1:]]
    return [replace(first, role="user"), *rest]


def _alternate(messages: Conversation) -> Conversation:
    """The user speaks first, and nobody speaks twice in a row."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "assistant" and (not turns or turns[-1].role == "system"):
            turns.append(Message("user", ""))
        turns += run if role == "tool" else [_join(*run)]  # each result answers its own call
    return turns
