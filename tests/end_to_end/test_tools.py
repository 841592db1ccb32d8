"""Schemas and tool calls in a real pool, through the SDKs' own helpers. SmolLM2's template knows no tools."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion

from tests.end_to_end.bound import ASKED, ask, check_recovered, read_into_the_json
from tests.end_to_end.forking import forking
from tests.end_to_end.pool import pool
from tests.engines.text.replies import FAMILIES
from tests.engines.tiny import PIECES, sentencepiece
from tests.runtime.tiny import save_tiny

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Weather(pydantic.BaseModel):
    """Look up the weather."""

    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)


TOOL = openai.pydantic_function_tool(Weather)
HELD_AT = 100  # tokens of the tiny model's answer: past the head of a call, and short of the end of any tour


def lend(it, name, engine, **llm):
    (file := it.folder / f"{name}.yaml").write_text(json.dumps({"engines": {"llm": llm}}))
    return it.lend(name, 2, engine=engine, flags=["--config", file])


@pytest.fixture(scope="module")
def engine():
    with forking("tests.end_to_end.faulty_engine:faulty") as command:
        yield command


@pytest.fixture(scope="module")
def it(tmp_path_factory, smol, engine):
    with pool(tmp_path_factory.mktemp("tools"), resume_wait=300, load_wait=300) as it:
        lend(it, "first", engine, model_id=str(smol)).wait_ready()
        yield it


@pytest.fixture
def chat(it):
    return it.server.sdk.chat.completions


@pytest.fixture
def messages(it):
    return anthropic.Anthropic(
        base_url=it.server.root, api_key=it.server.key, http_client=it.server.http
    ).messages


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
    (choice,) = chat.create(**asked, response_format={"type": "json_object"}, max_tokens=1).choices
    assert (choice.message.content[0], choice.finish_reason) == ("{", "length")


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


def test_the_other_two_protocols_make_the_same_call(it, messages, smol):
    common = {"model": str(smol), "extra_body": {"temperature": 0}}
    choice = {"type": "function", "name": "Weather"}
    with it.server.sdk.responses.stream(**common, input=QUESTION, tools=[TOOL], tool_choice=choice) as stream:
        response = stream.get_final_response()
    tool = {key: TOOL["function"][key] for key in ("name", "description")}
    common |= {"messages": QUESTION, "tools": [tool | {"input_schema": TOOL["function"]["parameters"]}]}
    with messages.stream(**common, max_tokens=64, tool_choice=choice | {"type": "tool"}) as stream:
        (block,) = stream.get_final_message().content
    assert Weather(**block.input) == response.output[0].parsed_arguments
    assert messages.count_tokens(**common).input_tokens == response.usage.input_tokens


def test_the_other_two_protocols_follow_a_schema(it, messages, smol):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Zürich"]

    common = {"model": str(smol), "extra_body": {"temperature": 0}}
    response = it.server.sdk.responses.parse(**common, input=QUESTION, text_format=Place)
    message = messages.parse(**common, messages=QUESTION, max_tokens=64, output_format=Place)
    assert response.output_parsed == message.parsed_output == Place(city="Oslo")


def test_a_message_is_continued(messages, smol):
    turns = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of"},
    ]
    message = messages.create(model=str(smol), messages=turns, max_tokens=3, extra_body={"temperature": 0})
    assert message.content[0].text == " France is Paris"


def test_an_unsupported_feature_is_a_400_that_names_it_before_any_stream(chat, asked):
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat.create(**asked, response_format={"type": "json_schema", "json_schema": schema}, stream=True)


def test_killing_the_worker_inside_a_json_answer_and_a_calls_arguments_changes_nothing(it, smol, engine):
    def streams(**more):
        return {finish: ask(it.server.sdk, str(smol), finish, **more) for finish in ASKED}

    undisturbed = {finish: list(stream) for finish, stream in streams().items()}
    running = streams(extra_body={"speculation": False})  # or drafts might end them before the kill
    openings = {finish: read_into_the_json(stream) for finish, stream in running.items()}
    it.named("first").kill()
    lend(it, "heir", engine, model_id=str(smol))
    for finish, stream in running.items():
        check_recovered([*openings[finish], *stream], undisturbed[finish], finish)


@pytest.fixture(scope="module")
def ring(it, engine, tmp_path_factory):
    """A tiny random model in two stages, with two spares for the second."""
    shape = {"vocab_size": len(PIECES), "num_hidden_layers": 2, "max_position_embeddings": 2048}
    folder = save_tiny(tmp_path_factory.mktemp("tiny"), "llama", shape)
    sentencepiece(FAMILIES["hermes"]).save_pretrained(folder)
    for name, layers in {"head": "0:1", "a": "1:2", "b": "1:2", "c": "1:2"}.items():
        lend(it, name, engine, model_id=str(folder), alias="tiny", layers=layers)
    it.settle(parts=4)


@pytest.mark.usefixtures("ring")
@pytest.mark.parametrize("finish", ASKED)
def test_a_ring_that_loses_a_stage_goes_on_under_its_grammar(it, finish):
    *undisturbed, last = ask(it.server.sdk, "tiny", finish, stream_options={"include_usage": True})
    (hold := it.folder / "hold").write_text(str(last.usage.prompt_tokens + HELD_AT))
    stream = ask(it.server.sdk, "tiny", finish)
    opening = read_into_the_json(stream)
    it.named(last.gpupool["route"][1]).kill()
    hold.unlink()
    check_recovered([*opening, *stream], undisturbed, finish)
