"""Tools, templates in the manner of each family, and what a reader makes of a reply."""

import json
from typing import NamedTuple

from gpupool.api.generation import gather
from gpupool.engines.text.reply import ReplyReader
from gpupool.protocol.events import Delta
from gpupool.protocol.tasks import Tool

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Zürich"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
}
WEATHER = Tool("weather", "The forecast", json.dumps(WEATHER_SCHEMA))
NOW = Tool("now", "The time", '{"type": "object", "properties": {}}')

_TOOLS = "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_CALLS = {
    "hermes": f'<tool_call>{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}</tool_call>',
    "xml": f"<tool_call><function={_NAME}>"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    "</function></tool_call>",
    "llama": f'{{# ipython #}}{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}',
    "mistral list": "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
    "[TOOL_CALLS][{{ c.function | tojson }}]",
    "mistral": f"[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}",
}


def _template(tools="", call="", ending=""):
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return (
        tools
        + "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        + calls
        + "{% endfor %}[reply]"
        + ending
    )


FAMILIES = {name: _template(_TOOLS, call) for name, call in _CALLS.items()} | {"no tools": _template()}
MAY_THINK = FAMILIES["hermes"] + "{% if enable_thinking is false %}<think></think>\n{% endif %}"
OPENS_THINKING = FAMILIES["hermes"] + "{# up to </think> #}<think>\n"


class Reply(NamedTuple):
    text: str = ""
    calls: tuple = ()  # each a name and its arguments, parsed
    reasoning: str = ""


def reply_of(deltas):
    whole = gather(deltas)
    return Reply(
        whole.text, tuple((call.name, json.loads(call.arguments)) for call in whole.calls), whole.reasoning
    )


def read(form, pieces, stops=()):
    """A delta for each piece, and one for the end."""
    reader, deltas = ReplyReader(form, stops), []
    for piece in (*pieces, None):
        reader.end() if piece is None else reader.push(piece)
        deltas.append(Delta(0, **reader.release()._asdict()))
    return deltas
