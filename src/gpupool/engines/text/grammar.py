"""Writes the grammars that bind a reply or a call, in llguidance's form of Lark."""

import json
import re
from typing import Any

from gpupool.engines.text.reply import ReplyForm
from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import Tool

MAX_SCHEMA_CHARACTERS = 2**20
MAX_SCHEMA_VALUES = 5000  # it bounds the compiler's time and the depth of its recursion

# One line, with one space at most after a comma or colon: a model may fill any room with whitespace.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_SPACE = r"SPACE: /[ \n]{1,2}/"
_OPENS_KEYS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def reply_grammar(form: ReplyForm) -> str:
    """Thinking, if there may be any, and then calls or an answer under the schema."""
    rules, bodies, thought = [_SPACE], [], ""
    if form.thinking:
        start = "" if form.thinks else _regex(form.thinking.start)
        rules.append(f"thought[lazy]: /{start}(?s:.*){_regex(form.thinking.end)}/")
        thought = "thought SPACE?" if form.thinks else "(thought SPACE?)?"
    if form.schema is not None and not form.must_call:
        rules.append(f"answer: {answer_rule(form.schema)}")
        bodies.append("answer")
    if tools := form.tools:
        dialect, names = form.dialect, []
        for index, tool in enumerate(callable_tools(form)):
            names.append(f"call_{index}")
            rules.append(f"{names[-1]}: {_text(tool.name + dialect.middle)} arguments_{index}")
            rules.append(f"arguments_{index}: {arguments_rule(tool, exact=tool.strict or form.must_call)}")
        rules.append(f"call: ({' | '.join(names)}) {_text(dialect.tail)}")
        first = _text(dialect.opening + dialect.head)
        more = f"({_text(dialect.between + dialect.head)} call)*" if tools.parallel else ""
        bodies.append(f"{first} call {more} {_text(dialect.closing)}")
    return "\n".join([f"start: {thought} ({' | '.join(bodies)})", *rules])


def arguments_grammar(tool: Tool) -> str:
    """From where a call's arguments begin. The token that ends them may go on with anything."""
    return f"start: SPACE? arguments /(?s:.+)/?\n{_SPACE}\narguments: {arguments_rule(tool, exact=True)}"


def callable_tools(form: ReplyForm) -> list[Tool]:
    if (tools := form.tools) is None:
        return []
    return [tool for tool in tools.offered if tools.forced in (None, tool.name)]


def answer_rule(schema: str) -> str:
    return _json_rule(_read(schema, "the answer", "response_format"), exact=True)


def arguments_rule(tool: Tool, *, exact: bool) -> str:
    """Unless `exact`, features that cannot be enforced are passed over."""
    schema = {"type": "object"} | _read(tool.parameters, f"the tool {tool.name!r}", "tools")
    listed, needed = schema.get("properties"), schema.get("required", [])
    # JSON Schema would allow any other key, but a function takes only the arguments that it lists.
    is_plain = isinstance(listed, dict) and isinstance(needed, list) and not _OPENS_KEYS & schema.keys()
    if is_plain and all(str(key) in schema["properties"] for key in needed):
        schema["additionalProperties"] = False
    return _json_rule(schema, exact=exact)


def _json_rule(schema: dict[str, Any], *, exact: bool) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not exact}})


def _read(schema: str, owner: str, param: str) -> dict[str, Any]:
    def refuse(size: str) -> TaskError:
        return TaskError("invalid_request", f"The schema of {owner} has {size}. Make it smaller.", param)

    if len(schema) > MAX_SCHEMA_CHARACTERS:
        raise refuse(f"{len(schema)} characters, over the limit of {MAX_SCHEMA_CHARACTERS}")
    parsed: dict[str, Any] = json.loads(schema)
    values: list[object] = [parsed]
    for value in values:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(values) > MAX_SCHEMA_VALUES:
            raise refuse(f"more JSON values than the limit of {MAX_SCHEMA_VALUES}")
    return parsed


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False) if literal else ""


def _regex(literal: str) -> str:
    return re.escape(literal).replace("/", r"\/")
