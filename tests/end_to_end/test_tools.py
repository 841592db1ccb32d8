"""Schemas and tool calls on a real model whose template knows no tools, through the SDKs' own helpers."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion

from tests.end_to_end.bound import check_that_a_fault_changes_neither
from tests.end_to_end.pool import pool

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Weather(pydantic.BaseModel):
    """Look up the weather."""

    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)


TOOL = openai.pydantic_function_tool(Weather)


@pytest.fixture(scope="module")
def it(tmp_path_factory, smol):
    with pool(tmp_path_factory.mktemp("tools"), resume_wait=300, load_wait=300) as it:
        it.add_worker("first", model=smol)
        yield it


@pytest.fixture
def chat(it):
    return it.server.sdk.chat.completions


@pytest.fixture
def asked(smol):
    return {"model": str(smol), "messages": QUESTION, "temperature": 0}


def test_a_parsed_answer_and_a_free_one_share_a_batch_and_each_equals_itself_alone(chat, asked):
    def free():
        return chat.create(**asked, max_tokens=16).choices[0].message.content

    with ThreadPoolExecutor() as threads, chat.stream(**asked, response_format=Weather) as stream:
        beside = threads.submit(free)
        streamed = stream.get_final_completion().choices[0].message.parsed
    assert isinstance(streamed, Weather)
    assert streamed == chat.parse(**asked, response_format=Weather).choices[0].message.parsed
    assert beside.result() == free()


def test_a_json_object_is_one_until_the_cap_ends_it(chat, asked):
    (choice,) = chat.create(**asked, response_format={"type": "json_object"}, max_tokens=2).choices
    assert (choice.message.content[:2], choice.finish_reason) == ('{"', "length")


def test_a_tool_round_trip(chat, asked):
    offer = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    with chat.stream(**asked, **offer) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(streamed.function.parsed_arguments, Weather)

    body = chat.with_raw_response.create(**asked, **offer).http_response.json()
    (choice,) = ChatCompletion.model_validate(body, strict=True).choices
    (call,) = choice.message.tool_calls
    assert (call.function.arguments, choice.finish_reason) == (streamed.function.arguments, "tool_calls")

    result = {"role": "tool", "tool_call_id": call.id, "content": "Heavy snow and minus 12 degrees"}
    asked["messages"] = [*QUESTION, body["choices"][0]["message"], result]
    assert "snow" in chat.create(**asked, tools=[TOOL], max_tokens=24).choices[0].message.content


def test_the_other_two_protocols_make_the_same_call(it, smol):
    common = {"model": str(smol), "extra_body": {"temperature": 0}}
    response = it.server.sdk.responses.parse(
        **common, input=QUESTION, tools=[TOOL], tool_choice={"type": "function", "name": "Weather"}
    )
    tool = {key: TOOL["function"][key] for key in ("name", "description")}
    tool["input_schema"] = TOOL["function"]["parameters"]
    common = {"model": str(smol), "messages": QUESTION, "tools": [tool]}
    messages = anthropic.Anthropic(
        base_url=it.server.root, api_key=it.server.key, http_client=it.server.http
    ).messages
    choice = {"type": "tool", "name": "Weather"}
    with messages.stream(
        **common, max_tokens=64, tool_choice=choice, extra_body={"temperature": 0}
    ) as stream:
        (block,) = stream.get_final_message().content
    assert Weather(**block.input) == response.output[0].parsed_arguments
    assert messages.count_tokens(**common).input_tokens == response.usage.input_tokens


def test_an_unsupported_feature_is_a_400_that_names_it_before_any_stream(chat, asked):
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat.create(**asked, response_format={"type": "json_schema", "json_schema": schema}, stream=True)


def test_killing_the_worker_inside_a_json_answer_and_a_calls_arguments_changes_nothing(it, smol):
    def replace_the_worker():
        it.workers[-1].kill()
        it.add_worker("heir", model=smol)

    check_that_a_fault_changes_neither(it.server.sdk, str(smol), replace_the_worker)
