"""The tools of `/v1/responses`. A model knows only functions, so the other kinds are put to it as those."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gpupool.protocol.conversation import make_tool, schema_text
from gpupool.protocol.openai.generation import required, unsupported
from gpupool.protocol.tasks import Tool

Kind = Annotated[str, Meta(max_length=64)]

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Struct, frozen=True, omit_defaults=True):
    type: Kind
    syntax: Kind | None = None
    definition: str | None = None


class ResponsesTool(Struct, frozen=True, omit_defaults=True):
    type: Kind
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: "tuple[ResponsesTool, ...] | None" = None  # of a namespace


class Offer(NamedTuple):
    """A tool as the model sees it, and as the client knows it."""

    function: Tool
    name: str
    namespace: str | None
    custom: bool  # it takes a text, not arguments


def offers(tools: Sequence[ResponsesTool], path: str) -> Iterator[Offer]:
    for i, tool in enumerate(tools):
        at = f"{path}[{i}]"
        if tool.type != "namespace":
            yield _offer(tool, at)
            continue
        namespace = required(tool.name, f"{at}.name")
        for j, member in enumerate(tool.tools or ()):
            # The namespace is described once: there may be dozens of tools in it.
            yield _offer(member, f"{at}.tools[{j}]", namespace, None if j else tool.description)


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return schema_text({"input": text})


def custom_input(arguments: str) -> str:
    """The text in a call to a custom tool, even under another key. Failing that, all that the model wrote."""
    try:
        given = msgspec.json.decode(arguments, type=dict[str, str])
    except (msgspec.DecodeError, RecursionError):
        return arguments
    return next(iter(given.values())) if len(given) == 1 else given.get("input", arguments)


def _offer(tool: ResponsesTool, path: str, namespace: str | None = None, preface: str | None = None) -> Offer:
    if tool.type not in ("function", "custom"):
        raise unsupported(path, f"tools of type {tool.type!r}")
    name, custom = required(tool.name, f"{path}.name"), tool.type == "custom"
    notes = [preface, tool.description]
    if custom and tool.format and tool.format.definition:
        notes.append(f"The text in `input` must follow this grammar:\n{tool.format.definition}")
    description, parameters = "\n\n".join(filter(None, notes)), _ONE_TEXT if custom else tool.parameters
    function = make_tool(function_name(name, namespace), description, parameters, tool.strict, path)
    return Offer(function, name, namespace, custom)
