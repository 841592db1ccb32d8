"""How each family of models writes its tool calls and marks its thinking."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpupool.protocol.tasks import ToolCall


@dataclass(frozen=True)
class Dialect:
    """One call is `head`, its name, `middle`, its arguments as JSON, and `tail`."""

    head: str
    middle: str
    tail: str = ""
    between: str = ""
    opening: str = ""  # before the first call
    closing: str = ""  # after the last
    flag: str = ""  # opens calls that could otherwise be taken for an answer in JSON
    short_ids: bool = False  # its template insists on ids of nine letters and digits

    def write(self, calls: Iterable[ToolCall]) -> str:
        written = (self.head + call.name + self.middle + call.arguments + self.tail for call in calls)
        return self.opening + self.between.join(written) + self.closing

    def flagged(self) -> "Dialect":
        return replace(self, opening=self.flag + self.opening)


HERMES = Dialect('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n")
# Left alone, these models put each argument in a tag of its own. A schema can bind only JSON.
XML = Dialect("<tool_call>\n<function=", ">\n", "\n</function>\n</tool_call>", "\n")
LLAMA = Dialect('{"name": "', '", "parameters": ', "}", "; ", flag="<|python_tag|>")
MISTRAL_LIST = Dialect('{"name": "', '", "arguments": ', "}", ", ", "[TOOL_CALLS][", "]", short_ids=True)
MISTRAL = Dialect("[TOOL_CALLS]", "[ARGS]", short_ids=True)


class Thinking(NamedTuple):
    start: str
    end: str


_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))

# Where these are special tokens, parsers and grammars must still see them as text.
MARKERS = frozenset(
    {"<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"}
    | {marker for pair in _THINKING for marker in pair}
)


def find_dialect(template: str) -> Dialect | None:
    """None where the template knows no tools, or teaches a form of call that we cannot read."""
    if "<function=" in template and "<parameter=" in template:
        return XML
    if "[TOOL_CALLS]" in template:
        return MISTRAL if "[ARGS]" in template else MISTRAL_LIST
    if "<tool_call>" in template and "<arg_key>" not in template:
        return HERMES
    if '"parameters"' in template and ("ipython" in template or "<|python_tag|>" in template):
        return LLAMA
    return None


def find_thinking(template: str, added_tokens: Container[str]) -> Thinking | None:
    for pair in _THINKING:
        if pair.start in template or pair.end in template or pair.end in added_tokens:
            return pair
    return None
