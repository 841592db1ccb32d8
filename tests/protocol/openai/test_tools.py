"""How a chat request's tools, schema, reasoning switches and pictures become a task."""

import base64
import json

import pytest

from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.tasks import Message, Picture, Tool, Tools
from tests.protocol.openai.test_requests import USER, both, messages, refusal, task

NO_PARAMETERS = '{"type":"object","properties":{}}'
F, G = (Tool(name, parameters=NO_PARAMETERS) for name in "fg")
FILE = bytes(range(256))


def function(name, **fields):
    return {"type": "function", "function": {"name": name} | fields}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(function, names))}}


def image(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def test_a_tool_keeps_its_schema_in_order_and_null_means_absent():
    schema = {"type": "object", "properties": {"z": {"const": "é"}, "a": {}}}
    tools = [function("f", description=None, parameters=None, strict=None)]
    tools.append(function("mcp.h", description="Help", parameters=schema, strict=True))
    text = '{"type":"object","properties":{"z":{"const":"é"},"a":{}}}'
    assert task(ChatRequest, tools=tools).tools == Tools((F, Tool("mcp.h", "Help", text, True)))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": "none"}, None),
        ({"parallel_tool_calls": False}, Tools((F, G), parallel=False)),
        ({"tool_choice": "required"}, Tools((F, G), "required")),
        ({"tool_choice": function("g")}, Tools((F, G), "required", "g", parallel=False)),
        ({"tool_choice": allowed("required", "g")}, Tools((G,), "required")),
        ({"tool_choice": allowed("auto")}, None),
    ],
)
def test_each_way_to_choose(fields, expected):
    assert task(ChatRequest, tools=[function("f"), function("g")], **fields).tools == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [function("f")], "tool_choice": function("missing")}, "'missing'"),
        ({"tools": [function("f")], "tool_choice": allowed("auto", "missing")}, "'missing'"),
        ({"tools": [function("f")], "tool_choice": {"type": "custom"}}, "'custom'"),
        ({"tool_choice": "required"}, "no tool"),
        ({"tools": [function("f"), function("f")]}, "'f'"),
        ({"tools": [function('a">b')]}, 'a">b'),
        ({"tools": [function("f", parameters={"type": "string"})]}, "object"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "json_schema.schema"),
    ],
)
def test_a_wrong_tool_or_format_is_named(fields, named):
    assert named in refusal(ChatRequest, **fields).message


@both
def test_a_response_format_becomes_a_schema(schema):
    wanted = {"type": "array", "items": {"type": "integer"}}
    given = {"type": "json_schema", "json_schema": {"name": "x", "schema": wanted}}
    assert json.loads(task(schema, response_format=given).schema) == wanted
    assert json.loads(task(schema, response_format={"type": "json_object"}).schema) == {"type": "object"}


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({"chat_template_kwargs": {"other": 1}}, None),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"chat_template_kwargs": {"thinking": True}}, True),
    ],
)
def test_thinking_is_switched(fields, thinking):
    assert task(ChatRequest, **fields).thinking is thinking


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_is_kept_apart(field):
    found = messages({"role": "assistant", "content": "4", field: "2 + 2"})
    assert found == (Message("assistant", "4", reasoning="2 + 2"),)


def test_pictures_keep_their_places_among_the_texts():
    picture = image("data:image/png;base64," + base64.b64encode(FILE).decode())
    a, b, c = ({"type": "text", "text": text} for text in "abc")
    (message,) = messages(USER | {"content": [picture, a, b, picture, c, picture]})
    assert message.content == "a\nbc"
    assert message.pictures == (Picture(FILE, 0), Picture(FILE, 3), Picture(FILE, 4))


@pytest.mark.parametrize(
    "text",
    [
        base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(FILE).decode().rstrip("="),
        base64.b64encode(FILE).decode().replace("=", "%3D"),
    ],
)
def test_base64_reads_as_any_encoder_writes_it(text):
    (message,) = messages(USER | {"content": [image(f"DATA:;charset=x;BASE64,{text}")]})
    assert message.pictures == (Picture(FILE, 0),)


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("http://127.0.0.1/a.png", "data URI"),
        ("file:///a.png", "data URI"),
        ("data:image/png;base64,é!", "base64"),
        ("data:image/png;base64,", "empty"),
    ],
)
def test_only_a_data_uri_is_a_picture(url, named):
    failure = refusal(ChatRequest, messages=[USER | {"content": [image(url)]}])
    assert failure.param == "messages[0].content[0].image_url"
    assert named in failure.message
