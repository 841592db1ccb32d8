"""`/v1/messages`, through Anthropic's SDK and on the wire."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from gpupool.protocol.events import Delta, TaskError
from gpupool.protocol.tasks import Message, Picture, ToolCall
from tests.api.answers import CITY, CUT_IN_A_CALL, EVERYTHING, PIXELS, PIXELS_64, named_events, saying
from tests.api.scripted import KEY, MODEL, PROMPT_TOKENS, output

PATH = "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": MODEL, "max_tokens": 9, "messages": HI}
WEATHER = {"name": "weather", "input_schema": CITY}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS_64}}
USE = {"type": "tool_use", "id": "a", "name": "weather"}
PREFILLED = [*HI, {"role": "assistant", "content": "{"}]
EVENTS = TypeAdapter(RawMessageStreamEvent)


class Place(BaseModel):
    city: str


@pytest.fixture
def client(url, stranger):
    return anthropic.AsyncAnthropic(base_url=url, api_key=KEY, http_client=stranger, max_retries=0)


def error_of(response, status):
    assert response.status_code == status, response.text
    return ErrorResponse.model_validate(response.json(), strict=True).error


def asking(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


async def test_a_plain_question_is_answered_with_no_thinking(client, service):
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    message = await client.messages.create(**ASK, system=system, metadata={"user_id": "x" * 500})
    assert (message.content[0].text, message.stop_reason) == ("Hello", "end_turn")
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (3, 2, 2)
    (task,) = service.tasks
    assert task.prompts[0].messages == (Message("system", "Be brief"), Message("user", "Hi"))
    assert (task.sampling.max_tokens, task.thinking, task.tools) == (9, False, None)


@pytest.mark.parametrize("script", [EVERYTHING, CUT_IN_A_CALL, saying("")])
async def test_replies_have_the_sdks_types_and_every_block_is_closed(http, service, script):
    service.script = script
    whole = anthropic.types.Message.model_validate((await http.post(PATH, json=ASK)).json(), strict=True)
    events = named_events(await http.post(PATH, json=ASK | {"stream": True}))
    kinds = [EVENTS.validate_python(event, strict=True).type for event in events]
    blocks = ["content_block_start", "content_block_stop"] * len(whole.content)
    assert whole.content
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        "message_start",
        *blocks,
        "message_delta",
        "message_stop",
    ]


async def test_the_stream_helper_gathers_what_a_whole_reply_holds(client, service):
    service.script = EVERYTHING
    request = ASK | {"tools": [WEATHER], "thinking": {"type": "adaptive"}}
    async with client.messages.stream(**request) as stream:
        streamed = await stream.get_final_message()
    for message in (streamed, await client.messages.create(**request)):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text) == ("Two cities.", "Looking\u2028up")
        assert [(call.id, call.input) for call in calls] == [
            ("first", {"city": "Oslo"}),
            ("second", {"city": "Lima"}),
        ]
        assert (message.stop_reason, message.usage.input_tokens, message.usage.output_tokens) == (
            "tool_use",
            3,
            7,
        )
    assert service.tasks[0].thinking is True


async def test_our_own_blocks_are_sent_back_with_results_and_pictures(client, service):
    service.script = EVERYTHING
    first = await client.messages.create(**ASK, tools=[WEATHER])
    results = [
        {"type": "tool_result", "tool_use_id": "first", "content": [{"type": "text", "text": "Map"}, IMAGE]},
        {"type": "tool_result", "tool_use_id": "second", "content": "No such city", "is_error": True},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Notes"}},
        IMAGE,
    ]
    turns = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    await client.messages.create(**ASK | {"messages": turns})
    calls = (
        ToolCall("first", "weather", '{"city":"Oslo"}'),
        ToolCall("second", "weather", '{"city":"Lima"}'),
    )
    assert service.tasks[1].prompts[0].messages == (
        Message("user", "Hi"),
        Message("assistant", "Looking\u2028up", tool_calls=calls, reasoning="Two cities."),
        Message("tool", "Map", tool_call_id="first", pictures=(Picture(PIXELS, 3),)),
        Message("tool", "Error:\nNo such city", tool_call_id="second"),
        Message("user", "Notes", pictures=(Picture(PIXELS, 5),)),
    )


async def test_the_parse_helper_sends_its_schema_and_reads_the_answer(client, service):
    service.script = saying('{"city": "Oslo"}')
    message = await client.messages.parse(**ASK, output_format=Place)
    assert message.parsed_output == Place(city="Oslo")
    assert json.loads(service.tasks[0].schema)["required"] == ["city"]


async def test_a_last_message_from_the_assistant_is_continued_and_in_a_chat_only_if_asked(http, service):
    await http.post(PATH, json=ASK | {"messages": PREFILLED})
    for asked in (True, False):
        await http.post(
            "/v1/chat/completions", json=ASK | {"messages": PREFILLED, "continue_final_message": asked}
        )
    assert [(len(task.prompts[0].messages), task.prefill) for task in service.tasks] == [
        (1, "{"),
        (1, "{"),
        (2, ""),
    ]


async def test_claude_codes_changing_first_line_stays_out_of_the_prompt(client, service):
    texts = ("x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "Be brief")
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "fly"}],
    }
    await client.messages.create(
        **ASK | asking(found), system=[{"type": "text", "text": text} for text in texts]
    )
    system, result = service.tasks[0].prompts[0].messages
    assert (system.content, result.content) == ("Be brief", "The tool fly can be called.")


async def test_the_stop_sequence_that_ended_an_answer_is_named(client, service):
    service.script = (output(Delta(0, (1,), "One", finish="stop", stop_text="END"), last=True),)
    message = await client.messages.create(**ASK, stop_sequences=["\n", "END"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")
    assert service.tasks[0].sampling.stop == ("\n", "END")


async def test_a_call_cut_by_the_cap_has_no_input(client, service):
    service.script = CUT_IN_A_CALL
    message = await client.messages.create(**ASK, tools=[WEATHER])
    assert (message.stop_reason, message.content[1].input) == ("max_tokens", {})


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ("auto", None, True)),
        ({"type": "any", "disable_parallel_tool_use": True}, ("required", None, False)),
        ({"type": "tool", "name": "weather"}, ("required", "weather", False)),
        ({"type": "none"}, None),
    ],
)
async def test_a_tool_choice_reaches_the_task(http, service, choice, expected):
    await http.post(PATH, json=ASK | {"tools": [WEATHER], "tool_choice": choice})
    tools = service.tasks[0].tools
    assert (tools and (tools.choice, tools.forced, tools.parallel)) == expected


async def test_tokens_are_counted_with_the_tools_and_nothing_is_generated(client, service):
    service.script = (output(Delta(0, finish="length"), last=True),)
    turns = [*HI, {"role": "assistant", "content": "Hello"}]
    count = await client.beta.messages.count_tokens(model=MODEL, messages=turns, tools=[WEATHER])
    assert count.input_tokens == PROMPT_TOKENS
    assert (service.tasks[0].count_only, service.tasks[0].tools.offered[0].name) == (True, "weather")


async def test_a_stream_that_breaks_raises_in_the_sdk(client, service):
    service.script = (output(Delta(0, (1,), "Hel")), TaskError("unavailable", "The worker left."))
    with pytest.raises(anthropic.APIStatusError, match="The worker left"):
        async for _ in await client.messages.create(**ASK, stream=True):
            pass


@pytest.mark.parametrize(
    ("failure", "status", "kind", "message"),
    [
        (
            TaskError("context_length_exceeded", "9 > 8"),
            400,
            "invalid_request_error",
            "prompt is too long: 9 > 8",
        ),
        (TaskError("model_not_found", "No model"), 404, "not_found_error", "No model"),
        (TaskError("rate_limited", "Slow down"), 429, "rate_limit_error", "Slow down"),
        (TaskError("overloaded", "Full"), 503, "overloaded_error", "Full"),
        (ValueError("secret"), 500, "api_error", "The server failed unexpectedly. Its log has the cause."),
    ],
)
async def test_a_failure_has_anthropics_shape(http, service, failure, status, kind, message):
    service.admission = (failure,)
    error = error_of(await http.post(PATH, json=ASK | {"stream": True}), status)
    assert (error.type, error.message) == (kind, message)


async def test_a_missing_key_has_anthropics_shape(stranger):
    assert error_of(await stranger.post(f"{PATH}/count_tokens", json=ASK), 401).type == "authentication_error"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "fly"}}, "fly"),
        ({"mcp_servers": [{"name": "files"}]}, "MCP"),
        ({"messages": PREFILLED, "tools": [WEATHER], "tool_choice": {"type": "any"}}, "cannot be continued"),
        ({"messages": [*HI, {"role": "assistant", "content": [USE]}]}, "each call's result"),
        ({"messages": []}, "`messages`"),
        (asking({"type": "image", "source": {"type": "url", "url": "cat.png"}}), "No URL is fetched"),
        (asking({"type": "document", "source": IMAGE["source"]}), "no PDF"),
        (asking(USE), "tool_use"),
        (asking({"type": "tool_result", "content": "Rain"}), "messages[0].content[0].tool_use_id"),
        (asking({"type": "search_result", "source": "notes", "content": []}), "search_result"),
        (asking({"type": "web_fetch_tool_result", "content": {"type": "x"}}), "web_fetch_tool_result"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(http, service, change, words):
    error = error_of(await http.post(PATH, json=ASK | change), 400)
    assert error.type == "invalid_request_error"
    assert words in error.message
    assert service.tasks == []
