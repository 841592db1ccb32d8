"""Reads the tool calls that a model writes of its own accord, in any family's form."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from gpupool.engines.text.parameters import tagged_arguments
from gpupool.engines.text.scanner import Reading, Scanner
from gpupool.protocol.tasks import Tool

_NAME = re.compile(r"[\w.:/-]*")
_GAP = re.compile(r"[\s,;]*")
_FENCE_LANGUAGES = ("", "json", "xml", "tool_call", "tool_code")
_ARGUMENTS = msgspec.json.Decoder(dict[str, Raw] | str | None)


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class _Written(Struct, forbid_unknown_fields=True):
    """Any other key, such as a description, shows that the object is not a call."""

    name: str = ""
    arguments: Raw = Raw()
    parameters: Raw = Raw()
    function: "_Written | None" = None
    type: str | None = None
    id: str | int | None = None


_WRITTEN = msgspec.json.Decoder(_Written | list[_Written])


class CallReader:
    """Each reading gives its calls, or none if any of them is malformed. What it passed is then text."""

    def __init__(self, scanner: Scanner, tools: Mapping[str, Tool], conforms: Callable[[Call], bool]) -> None:
        self._scanner = scanner
        self._tools = tools
        self._conforms = conforms

    def read(self, *, bare: bool) -> Reading[list[Call]]:
        """`bare`: JSON with no tag around it may be a call here."""
        scanner, calls = self._scanner, []
        if (yield from scanner.skip("```")) if bare else False:
            if (yield from self._name()).lower() in _FENCE_LANGUAGES:
                calls = yield from self._enclosed("```", self._marked_or_json)
        else:
            calls = yield from self._marked_or_json(bare)
        return calls if all(call.name in self._tools and self._conforms(call) for call in calls) else []

    def _marked_or_json(self, bare: bool = True) -> Reading[list[Call]]:
        scanner = self._scanner
        if (yield from scanner.skip("<tool_call>")):
            return (yield from self._enclosed("</tool_call>", self._function_or_json))
        if (yield from scanner.skip("[TOOL_CALLS]")):
            return (yield from self._mistral())
        if (yield from scanner.skip("<|python_tag|>")):
            yield from scanner.span()
            return (yield from self._function_or_json())
        if (yield from scanner.sees("<function=")):
            calls = yield from self._function()
            end = scanner.at
            yield from scanner.span()
            if not (yield from scanner.skip("</tool_call>")):  # Qwen3-Coder often omits only the opening tag
                scanner.at = end
            return calls
        return (yield from self._json()) if bare else []

    def _enclosed(self, end: str, read: Callable[[], Reading[list[Call]]]) -> Reading[list[Call]]:
        """Models often stop short of the last closing tag."""
        scanner, calls = self._scanner, list[Call]()
        yield from scanner.span()
        while not (yield from scanner.skip(end)) and (yield from scanner.peek()):
            if not (found := (yield from read())):
                return []
            calls += found
            yield from scanner.span(_GAP)
        return calls

    def _function_or_json(self) -> Reading[list[Call]]:
        is_function = yield from self._scanner.sees("<function=")
        return (yield from self._function() if is_function else self._json())

    def _json(self) -> Reading[list[Call]]:
        """Other JSON is told by its first key, so that it is not held back to its end."""
        scanner, start = self._scanner, self._scanner.at
        if (yield from scanner.skip("[")):
            yield from scanner.span()
        if not (yield from scanner.skip("{")):
            return []
        yield from scanner.span()
        if not (yield from scanner.skip('"')) or (yield from self._name()) not in _Written.__struct_fields__:
            return []
        scanner.at = start
        yield from scanner.brackets()
        try:
            written = _WRITTEN.decode(scanner.since(start))
        except (msgspec.DecodeError, RecursionError):
            return []
        calls = []
        for item in written if isinstance(written, list) else [written]:
            inner = item.function or item
            if (arguments := _object(bytes(inner.arguments or inner.parameters).decode())) is None:
                return []
            calls.append(Call(inner.name, arguments))
        return calls

    def _mistral(self) -> Reading[list[Call]]:
        scanner = self._scanner
        yield from scanner.span()
        if not (name := (yield from self._name())):
            return (yield from self._json())
        if (yield from scanner.skip("[CALL_ID]")):
            yield from self._name()
        yield from scanner.skip("[ARGS]")
        yield from scanner.span()
        arguments = yield from self._arguments()
        return [] if arguments is None else [Call(name, arguments)]

    def _function(self) -> Reading[list[Call]]:
        scanner = self._scanner
        yield from scanner.skip("<function=")
        name = yield from self._name()
        if name not in self._tools or not (yield from scanner.skip(">")):
            return []
        yield from scanner.span()
        is_json = yield from scanner.sees("{")
        arguments = yield from self._arguments() if is_json else self._parameters(self._tools[name])
        yield from scanner.span()
        return [Call(name, arguments)] if arguments and (yield from scanner.skip("</function>")) else []

    def _parameters(self, tool: Tool) -> Reading[str | None]:
        scanner, values = self._scanner, {}
        while (yield from scanner.skip("<parameter=")):
            key = yield from scanner.until(">")
            value = yield from self._value()
            if key is None or value is None:
                return None
            values[key] = value.removeprefix("\n").removesuffix("\n")
        return tagged_arguments(values, tool)

    def _value(self) -> Reading[str | None]:
        """Nothing is escaped in a value, so its closing tag counts only where the call's next tag follows."""
        scanner, start = self._scanner, self._scanner.at
        while (yield from scanner.until("</parameter>")) is not None:
            end = scanner.at
            yield from scanner.span()
            if (yield from scanner.sees("<parameter=")) or (yield from scanner.sees("</function>")):
                return scanner.text[start:end].removesuffix("</parameter>")
        return None

    def _arguments(self) -> Reading[str | None]:
        start = self._scanner.at
        if not (yield from self._scanner.sees("{")):
            return None
        yield from self._scanner.brackets()
        return _object(self._scanner.since(start))

    def _name(self) -> Reading[str]:
        start = self._scanner.at
        yield from self._scanner.span(_NAME)
        return self._scanner.since(start)


def _object(text: str) -> str | None:
    """Arguments as a JSON object. Some models leave them out, or quote them as OpenAI's API does."""
    try:
        value = _ARGUMENTS.decode(text or "null")
    except (msgspec.DecodeError, RecursionError):
        return None
    if isinstance(value, str):
        return _object(value)
    return "{}" if value is None else text
