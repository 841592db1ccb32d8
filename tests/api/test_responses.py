"""`/v1/responses`, through OpenAI's SDK and on the wire."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from gpupool.protocol.events import CallDelta, Delta, TaskError
from gpupool.protocol.tasks import Message, Picture, ToolCall
from tests.api.answers import CITY, CUT_IN_A_CALL, EVERYTHING, PIXELS, PIXELS_64, named_events, saying
from tests.api.scripted import MODEL, output
from tests.api.wire import error_of

PATH = "/v1/responses"
ASK = {"model": MODEL, "input": "Hi"}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
CLOCK = {"type": "function", "name": "clock"}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "a.*"},
}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "On disk", "tools": [CLOCK, PATCH]}
EVENTS = TypeAdapter(ResponseStreamEvent)


class Place(BaseModel):
    city: str


def without_ids(response):
    items = [{key: value for key, value in item.items() if key != "id"} for item in response["output"]]
    return response | {"id": None, "created_at": None, "output": items}


async def test_a_plain_question_is_answered(sdk, service):
    response = await sdk.responses.create(**ASK, instructions="Be brief", max_output_tokens=9, temperature=0)
    assert (response.output_text, response.status, response.temperature) == ("Hello", "completed", 0)
    assert (response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens) == (5, 2)
    (task,) = service.tasks
    assert task.prompts[0].messages == (Message("system", "Be brief"), Message("user", "Hi"))
    assert (task.sampling.max_tokens, task.tools, task.schema, task.thinking) == (9, None, None, None)


@pytest.mark.parametrize("script", [EVERYTHING, CUT_IN_A_CALL, saying("")])
async def test_a_stream_ends_in_the_whole_reply_and_both_have_the_sdks_types(http, service, script):
    service.script = script
    body = ASK | {"tools": [WEATHER, CLOCK], "tool_choice": {"type": "function", "name": "weather"}}
    whole = (await http.post(PATH, json=body)).json()
    events = named_events(await http.post(PATH, json=body | {"stream": True}))
    Response.model_validate(whole, strict=True)
    for number, event in enumerate(events):
        assert EVENTS.validate_python(event, strict=True).sequence_number == number
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"] != []


async def test_the_stream_helper_gathers_reasoning_text_and_calls(sdk, service):
    service.script = EVERYTHING
    async with sdk.responses.stream(**ASK, tools=[WEATHER]) as stream:
        pieces = [event.delta async for event in stream if event.type.endswith(".delta")]
        response = await stream.get_final_response()
    thought, _, *calls = response.output
    assert "".join(pieces) == 'Two cities.Looking\u2028up{"city": "Oslo"}{"city": "Lima"}'
    assert (thought.content[0].text, response.output_text) == ("Two cities.", "Looking\u2028up")
    assert [(call.call_id, call.parsed_arguments) for call in calls] == [
        ("first", {"city": "Oslo"}),
        ("second", {"city": "Lima"}),
    ]
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (7, 3)


async def test_our_own_output_is_one_message_when_it_is_sent_back(sdk, service):
    service.script = EVERYTHING
    first = await sdk.responses.create(**ASK, tools=[WEATHER])
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXELS_64}"}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief"}]},
        {"role": "user", "content": "Hi"},
        *first.output,
        {"type": "function_call_output", "call_id": "first", "output": "Rain"},
        {"type": "function_call_output", "call_id": "second", "output": [picture]},
    ]
    await sdk.responses.create(model=MODEL, input=items)
    calls = (
        ToolCall("first", "weather", '{"city": "Oslo"}'),
        ToolCall("second", "weather", '{"city": "Lima"}'),
    )
    assert service.tasks[1].prompts[0].messages == (
        Message("system", "Be brief"),
        Message("user", "Hi"),
        Message("assistant", "Looking\u2028up", tool_calls=calls, reasoning="Two cities."),
        Message("tool", "Rain", tool_call_id="first"),
        Message("tool", "", tool_call_id="second", pictures=(Picture(PIXELS, 0),)),
    )


async def test_custom_and_namespaced_tools_are_functions_to_the_model_and_themselves_to_the_client(
    http, service
):
    written = {"patch": '{"input":"a\\n"}', "mcp__files__clock": "{}", "mcp__files__patch": '{"text":"ab"}'}
    calls = tuple(CallDelta(i, f"id{i}", *call) for i, call in enumerate(written.items()))
    service.script = (output(Delta(0, (1,), calls=calls, finish="tool_calls"), last=True),)
    body = ASK | {"tools": [PATCH, FILES]}
    events = [
        EVENTS.validate_python(event, strict=True)
        for event in named_events(await http.post(PATH, json=body | {"stream": True}))
    ]
    items = events[-1].response.output
    assert [(item.type, item.namespace, item.name) for item in items] == [
        ("custom_tool_call", None, "patch"),
        ("function_call", "mcp__files__", "clock"),
        ("custom_tool_call", "mcp__files__", "patch"),
    ]
    assert [event.delta for event in events if event.type.endswith(".delta")] == ["a\n", "{}", "ab"]
    assert (items[0].input, items[2].input) == ("a\n", "ab")
    offered = service.tasks[0].tools.offered
    assert [tool.name for tool in offered] == list(written)
    assert (offered[0].description.endswith("a.*"), offered[1].description) == (True, "On disk")

    result = {"type": "custom_tool_call_output", "call_id": "id0", "output": "Done"}
    again = {
        "input": [*(item.to_dict() for item in items), result],
        "tool_choice": {"type": "custom", "name": "patch"},
    }
    await http.post(PATH, json=body | again)
    said, heard = service.tasks[1].prompts[0].messages
    assert {call.name: call.arguments for call in said.tool_calls} == written | {
        "mcp__files__patch": '{"input":"ab"}'
    }
    assert (heard, service.tasks[1].tools.forced) == (Message("tool", "Done", tool_call_id="id0"), "patch")


async def test_the_parse_helper_sends_its_schema_and_reads_the_answer(sdk, service):
    service.script = saying('{"city": "Oslo"}')
    response = await sdk.responses.parse(**ASK, text_format=Place, reasoning={"effort": "none"})
    assert response.output_parsed == Place(city="Oslo")
    assert json.loads(service.tasks[0].schema)["required"] == ["city"]
    assert service.tasks[0].thinking is False


async def test_an_answer_cut_by_the_cap_is_incomplete(sdk, service):
    service.script = CUT_IN_A_CALL
    response = await sdk.responses.create(**ASK, tools=[WEATHER])
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]


@pytest.mark.parametrize(
    ("choice", "offered", "mode", "forced"),
    [
        (None, ["weather", "clock"], "auto", None),
        ("required", ["weather", "clock"], "required", None),
        ({"type": "function", "name": "clock"}, ["weather", "clock"], "required", "clock"),
        ({"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}, ["clock"], "required", None),
    ],
)
async def test_a_tool_choice_reaches_the_task(http, service, choice, offered, mode, forced):
    body = ASK | {"tools": [WEATHER, CLOCK], "tool_choice": choice, "parallel_tool_calls": False}
    Response.model_validate((await http.post(PATH, json=body)).json())
    tools = service.tasks[0].tools
    assert ([tool.name for tool in tools.offered], tools.choice, tools.forced) == (offered, mode, forced)
    assert not tools.parallel


async def test_a_stream_that_breaks_raises_in_the_sdk_and_never_completes(sdk, http, service):
    service.script = (output(Delta(0, (1,), "Hel")), TaskError("unavailable", "The worker left."))
    with pytest.raises(openai.APIError, match="The worker left"):
        async for _ in await sdk.responses.create(**ASK, stream=True):
            pass
    events = named_events(await http.post(PATH, json=ASK | {"stream": True}))
    assert [EVENTS.validate_python(event).type for event in events[-2:]] == ["error", "response.failed"]


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id", "stateless"),
        ({"conversation": "conv_1"}, "conversation", "stateless"),
        ({"background": True}, "background", "background"),
        ({"input": []}, "input", "required"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores no responses"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0]",
            "input_file",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "cat.png"}]}]},
            "input[0].content[0].image_url",
            "data URI",
        ),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1]", "web_search"),
        ({"tools": [FILES | {"tools": [FILES]}]}, "tools[0].tools[0]", "namespace"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "fly"}}, "tool_choice", "fly"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema", "required"),
        ({"include": ["message.output_text.logprobs"]}, "include", "log probabilities"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(http, service, change, param, words):
    error = error_of(await http.post(PATH, json=ASK | change), 400)
    assert error["param"] == param
    assert words in error["message"]
    assert service.tasks == []
