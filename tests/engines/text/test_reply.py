"""Reasoning, text and calls are told apart, in every family's form, however the reply is cut."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool.api.generation import gather
from gpupool.engines.text.dialects import HERMES, LLAMA, MISTRAL, MISTRAL_LIST, XML, Thinking
from gpupool.engines.text.reply import ReplyForm
from gpupool.protocol.tasks import Tool, ToolCall, Tools
from tests.engines.text.replies import NOW, WEATHER, Reply, read, reply_of

THINK = Thinking("<think>", "</think>")
TOOLS = Tools((WEATHER, NOW))
FREE = ReplyForm(THINK, tools=TOOLS)
DIALECTS = [HERMES, XML, LLAMA, LLAMA.flagged(), MISTRAL, MISTRAL_LIST]

ARGUMENTS = '{"city": "Oslo", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
FUNCTION = (
    "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
)
OSLO, TIME = ("weather", json.loads(ARGUMENTS)), ("now", {})


def parse(text, form=FREE, stops=()):
    whole, by_character = (reply_of(read(form, pieces, stops)) for pieces in ([text], text))
    assert whole == by_character
    return whole


@pytest.mark.parametrize(
    "text",
    [
        TAGGED,
        TAGGED.removesuffix("</tool_call>"),
        f"<tool_call>[{CALL}]</tool_call>\n",
        f"<tool_call>\n{FUNCTION}\n</tool_call>",
        f"{FUNCTION}\n</tool_call>",
        f"<function=weather>{ARGUMENTS}</function>",
        "<|python_tag|>" + CALL.replace("arguments", "parameters"),
        f'{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}',
        f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}]',
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
        f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}",
        f"  {CALL}\n",
        f"```json\n{json.dumps(json.loads(CALL), indent=2)}\n```",
        f"```xml\n{TAGGED}\n```",
        f'{{"arguments": {json.dumps(ARGUMENTS)}, "name": "weather"}}',
        f'{{"id": "c", "type": "function", "function": {CALL}}}',
    ],
)
def test_each_form_of_call_is_read_alone_after_text_and_after_thinking(text):
    assert parse(text) == Reply(calls=(OSLO,))
    assert parse(f"I will look.\n\n{text.lstrip()}") == Reply("I will look.", (OSLO,))
    assert parse(f"<think>\nHm.\n</think>\n\n{text}") == Reply("", (OSLO,), "Hm.")


@pytest.mark.parametrize(
    "text",
    [
        TAGGED.replace("2}", "2"),
        TAGGED.replace("2}", "NaN}"),
        TAGGED.replace("weather", "unknown"),
        TAGGED.replace(ARGUMENTS, "[1]"),
        TAGGED[:40],
        "<tool_call>\n</tool_call>",
        FUNCTION.replace("</parameter>\n</function>", "</function>"),
        FUNCTION.replace("weather", "unknown"),
        "[TOOL_CALLS]weather[ARGS]{city}",
        f'[{CALL}, {{"name": "unknown"}}]',
        '{"name": "weather", "description": "The forecast", "parameters": {}}',
        f'{{"steps": [{CALL}]}}',
        f"Write {CALL} to call it.",
        '{"name": "weather", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}",
        "```python\nprint({})\n```\n\n",
        "  a < b, [c] <think> \n",
    ],
    ids=lambda text: text[:60],
)
def test_whatever_is_no_sound_call_of_an_offered_tool_is_text_to_the_letter(text):
    assert parse(text) == Reply(text)


def test_a_sound_call_after_a_malformed_one_counts():
    broken = "<tool_call>weather()</tool_call>"
    assert parse(f"{broken}\n{TAGGED} Done.") == Reply(f"{broken} Done.", (OSLO,))


def test_without_parallel_calls_only_the_first_counts():
    text = f'{CALL}; {{"name": "now"}}'
    assert parse(text).calls == (OSLO, TIME)
    assert parse(text, ReplyForm(tools=Tools(TOOLS.offered, parallel=False))) == Reply(calls=(OSLO,))


@pytest.mark.parametrize("text", ["A long word", "```python\nx = 1", '{"title": "A'])
def test_text_that_cannot_become_a_call_is_not_held_back(text):
    assert gather(read(FREE, text)[:-1]).text == text


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"\n\n  </parameter> b\n', '"a"\n\n  </parameter> b\n'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "007.5", "007.5"),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": "object"}, '{"é": 1.5}', {"é": 1.5}),
    ],
)
def test_a_tagged_argument_has_the_type_that_its_schema_gives(schema, written, value):
    tool = Tool(
        "f", parameters=json.dumps({"properties": {"x": schema}, "$defs": {"digit": {"enum": ["1"]}}})
    )
    text = f"<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    assert parse(text, ReplyForm(tools=Tools((tool,)))).calls == (("f", {"x": value}),)


@pytest.mark.parametrize(
    ("text", "thinks", "reply"),
    [
        ("\n<think>\na <b\n\nc\n</think>\n\nYes \n", False, Reply("Yes \n", reasoning="a <b\n\nc")),
        ("a</think>b</think>", True, Reply("b</think>", reasoning="a")),
        ("<think>a</think>b", True, Reply("b", reasoning="a")),
        (f"<think>{TAGGED} </thi", False, Reply(reasoning=f"{TAGGED} </thi")),
        ("<think>\n\n</think>\n\nb", False, Reply("b")),
        (" <thin", False, Reply(" <thin")),
    ],
)
def test_thinking_is_set_apart(text, thinks, reply):
    assert parse(text, ReplyForm(THINK, thinks, TOOLS)) == reply


def test_stop_strings_count_only_in_the_text():
    text = f"<think>Oslo</think>Os{TAGGED}lo, Oslo{TAGGED}"
    assert parse(text, stops=["Oslo"]) == Reply("Oslo, ", (OSLO,), "Oslo")


def test_an_answer_under_a_schema_is_never_taken_for_a_call():
    assert parse(CALL, ReplyForm(tools=TOOLS, dialect=LLAMA.flagged(), schema="{}")) == Reply(CALL)


FRAGMENTS = st.sampled_from(
    [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"),
        *("<function=now>", "</function>", "<parameter=a>", "</parameter>", "```", "json", "now", "END"),
        *('{"name": "now"', ', "arguments": ', CALL, TAGGED, FUNCTION, *'{}[]<>"\\\n ;é'),
    ]
)
TEXTS = st.lists(FRAGMENTS, max_size=12).map("".join)
CUTS = st.lists(st.integers(0, 200), max_size=12)


def cut(text, places):
    return [text[a:b] for a, b in itertools.pairwise([0, *sorted(places), None])]


@settings(max_examples=400)
@given(TEXTS, CUTS, st.booleans(), st.sampled_from([(), ("END", "\n}")]))
def test_any_way_of_cutting_any_text_gives_the_same_reply(text, places, thinks, stops):
    form = ReplyForm(THINK, thinks, TOOLS)
    whole = gather(read(form, [text], stops))
    assert gather(read(form, cut(text, places), stops)) == gather(read(form, text, stops)) == whole
    assert all(isinstance(json.loads(call.arguments), dict) for call in whole.calls)
    if not (whole.calls or thinks or stops or text.lstrip().startswith("<think>")):
        assert whole.text == text


@given(
    st.sampled_from(DIALECTS),
    st.sampled_from(["auto", "required"]),
    st.lists(TEXTS, min_size=1, max_size=3),
    CUTS,
)
def test_calls_read_back_as_written_whatever_their_strings_hold(dialect, choice, values, places):
    calls = [ToolCall("", "weather", json.dumps({"city": [value]})) for value in values]
    form = ReplyForm(tools=Tools(TOOLS.offered, choice), dialect=dialect)
    whole = gather(read(form, cut(dialect.write(calls), places)))
    assert [(call.index, call.arguments) for call in whole.calls] == [
        (i, c.arguments) for i, c in enumerate(calls)
    ]
    assert (whole.text, len({call.id for call in whole.calls})) == ("", len(calls))
