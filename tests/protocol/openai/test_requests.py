"""How request bodies become tasks, and which are refused."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool.protocol.events import TaskError
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.openai.completions import CompletionRequest
from gpupool.protocol.openai.decoding import decode
from gpupool.protocol.tasks import Message, Sampling, Task, TextPrompt, TokenPrompt, ToolCall

LIMITS = Limits()
USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "f", "description": None}}
LEAST = {ChatRequest: {"model": "m", "messages": [USER]}, CompletionRequest: {"model": "m", "prompt": "Hi"}}

both = pytest.mark.parametrize("schema", LEAST)


def parse(schema, body):
    return decode(body, schema, LIMITS).to_task("id", "salt", LIMITS)


def task(schema, **fields):
    return parse(schema, json.dumps(LEAST[schema] | fields).encode())


def messages(*given):
    return task(ChatRequest, messages=given).prompts[0].messages


def refusal(schema, **fields):
    with pytest.raises(TaskError) as raised:
        task(schema, **fields)
    failure = raised.value.failure
    assert failure.code == "invalid_request"
    assert f"`{failure.param}`" in failure.message
    return failure


def test_only_text_completions_have_a_default_cap():
    assert task(ChatRequest).sampling == Sampling()
    assert task(CompletionRequest).sampling == Sampling(max_tokens=16)


@both
def test_null_means_absent(schema):
    nulls = dict.fromkeys(set(schema.__struct_fields__) - set(LEAST[schema]))
    assert task(schema, **nulls) == task(schema)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
        {"tools": [TOOL], "tool_choice": "none"},
        {"response_format": {"type": "text"}, "modalities": ["text"]},
        {"unknown": {"a": [1]}, "chat_template": "{{ 1 }}", "messages": [USER | {"unknown": 1}]},
        {"top_k": -1, "stop": [""], "logit_bias": {}, "logprobs": False, "top_logprobs": 0},
        {"top_k": 0, "stop": "", "echo": False, "stop_token_ids": []},
    ],
)
def test_what_asks_for_nothing_changes_nothing(fields):
    assert task(ChatRequest, **fields) == task(ChatRequest)


@both
def test_max_completion_tokens_outranks_max_tokens(schema):
    assert task(schema, max_tokens=9).sampling.max_tokens == 9
    assert task(schema, max_tokens=9, max_completion_tokens=3).sampling.max_tokens == 3


def test_a_minimum_length_is_met_by_ignoring_the_end_token():
    assert task(ChatRequest, min_tokens=5, ignore_eos=True).sampling == Sampling(ignore_eos=True)


def test_a_top_p_of_zero_keeps_the_likeliest_token():
    assert task(ChatRequest, top_p=0, top_k=40).sampling == Sampling(top_k=1)


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_are_the_string_form_in_any_role(role):
    message = {"role": role, "tool_call_id": "c"}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "cache_control": {}}]
    assert messages(message | {"content": parts[:1]}) == messages(message | {"content": "a"})
    assert messages(message | {"content": parts}) == messages(message | {"content": "a\nb"})


def test_a_developer_is_a_system_and_no_message_is_dropped():
    found = messages({"role": "developer", "content": "a"}, USER, {"role": "system", "content": "b"})
    assert found == (Message("system", "a"), Message("user", "Hi"), Message("system", "b"))


def test_tool_calls_and_results_in_the_history_are_passed_on():
    function = {"name": "f", "arguments": '{"x": 1}'}
    assert messages(
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "content": "2", "tool_call_id": "c"},
        {"role": "assistant", "function_call": function},
        {"role": "function", "name": "f", "content": "2"},
        {"role": "assistant", "content": None, "refusal": "No."},
    ) == (
        Message("assistant", "", tool_calls=(ToolCall("c", "f", '{"x": 1}'),)),
        Message("tool", "2", tool_call_id="c"),
        Message("assistant", "", tool_calls=(ToolCall("f", "f", '{"x": 1}'),)),
        Message("tool", "2", name="f", tool_call_id="f"),
        Message("assistant", "No."),
    )


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a", (TextPrompt("a"),)),
        (["a", "b"], (TextPrompt("a"), TextPrompt("b"))),
        ([0, 1], (TokenPrompt((0, 1)),)),
        ([[0], [1, 2]], (TokenPrompt((0,)), TokenPrompt((1, 2)))),
    ],
)
def test_a_prompt_has_four_forms(prompt, expected):
    assert task(CompletionRequest, prompt=prompt).prompts == expected


@both
@pytest.mark.parametrize(
    ("field", "values"),
    {
        "model": [None, "", 5, "m" * 2000],
        "n": [0, True, 1.5, "2", 10**30],
        "max_tokens": [-1, 2**63],
        "temperature": [-0.1, 2.1, "hot", 10**400],
        "top_k": [-2, 2**31],
        "seed": [2**63, -(2**63) - 1],
        "repetition_penalty": [0, 1e-300],
        "logit_bias": [{"a": 1}, {"-1": 1}, {"9" * 30: 1}, {"1": 101}, [1]],
        "stop": [5, {}],
        "stream": ["yes"],
        "stream_options": [{"include_usage": True}],
    }.items(),
)
def test_a_wrong_value_names_its_field(schema, field, values):
    assert [refusal(schema, **{field: value}).param for value in values] == [field] * len(values)


@pytest.mark.parametrize(
    ("message", "param"),
    [
        ({"content": "a"}, "role"),
        ({"role": "robot" * 1000, "content": "a"}, "role"),
        ({"role": "user"}, "content"),
        ({"role": "user", "content": 5}, "content"),
        ({"role": "user", "content": [{"type": "text"}]}, "content[0].text"),
        ({"role": "tool", "content": "a"}, "tool_call_id"),
        ({"role": "assistant", "tool_calls": [{"id": "c"}]}, "tool_calls[0].function"),
    ],
)
def test_a_wrong_message_is_named_by_its_place(message, param):
    failure = refusal(ChatRequest, messages=[USER, message])
    assert failure.param == f"messages[1].{param}"
    assert len(failure.message) < 300


@pytest.mark.parametrize("prompt", [None, [], [[]], [1, "a"], [[1], 2], [-1], [2**40], [1.5], [True]])
def test_a_wrong_prompt_is_refused(prompt):
    assert refusal(CompletionRequest, prompt=prompt).param.startswith("prompt")


@pytest.mark.parametrize(
    ("schema", "fields", "named"),
    [
        (ChatRequest, {"tools": [{"type": "web_search"}]}, "web_search"),
        (ChatRequest, {"functions": [TOOL["function"]]}, "tool calling"),
        (ChatRequest, {"response_format": {"type": "grammar"}}, "grammar"),
        (ChatRequest, {"messages": [USER | {"content": [{"type": "input_audio"}]}]}, "input_audio"),
        (ChatRequest, {"modalities": ["text", "audio"]}, "audio"),
        (ChatRequest, {"web_search_options": {}}, "web search"),
        (ChatRequest, {"top_logprobs": 2}, "logprobs: true"),
        (CompletionRequest, {"suffix": "end"}, "suffix"),
        (CompletionRequest, {"best_of": 3, "n": 2}, "best_of"),
        (CompletionRequest, {"min_tokens": 5}, "minimum length"),
        (CompletionRequest, {"guided_regex": "a+"}, "constrained output"),
    ],
)
def test_a_feature_that_cannot_be_honoured_is_named(schema, fields, named):
    assert named in refusal(schema, **fields).message


@pytest.mark.parametrize(
    ("schema", "fields", "limit", "variable"),
    [
        (ChatRequest, lambda k: {"n": k}, 128, "MAX_N"),
        (ChatRequest, lambda k: {"stop": ["a"] * k}, 64, "MAX_STOP_STRINGS"),
        (ChatRequest, lambda k: {"stop": "a" * k}, 1024, "MAX_STOP_LENGTH"),
        (ChatRequest, lambda k: {"logit_bias": dict.fromkeys(range(k), 1)}, 1024, "MAX_LOGIT_BIAS"),
        (ChatRequest, lambda k: {"logprobs": True, "top_logprobs": k}, 20, "MAX_TOP_LOGPROBS"),
        (CompletionRequest, lambda k: {"logprobs": k}, 20, "MAX_TOP_LOGPROBS"),
        (CompletionRequest, lambda k: {"prompt": ["a"] * k}, 1024, "MAX_CHOICES"),
        (CompletionRequest, lambda k: {"prompt": ["a"] * k, "n": 128}, 8, "MAX_CHOICES"),
    ],
)
def test_a_limit_is_exact_and_named(schema, fields, limit, variable):
    task(schema, **fields(limit))
    assert f"GPUPOOL_{variable}" in refusal(schema, **fields(limit + 1)).message


TEXT = st.text(st.sampled_from('a1"\\\0é🙂\ud83d\ude00'), max_size=4)
EDGES = st.sampled_from([0, 1, -1, 0.5, 2**31, 2**63 - 1, 2**63, 2**64, -(2**63) - 1, "text", "none"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | EDGES | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT | st.just("type"), inner, max_size=2),
    max_leaves=4,
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["developer", "user", "assistant", "tool", "function"])},
    optional=dict.fromkeys(["content", "name", "tool_call_id", "tool_calls"], TEXT | VALUES),
)


def check_task_or_refusal(schema, body):
    try:
        made = parse(schema, body)
    except TaskError as error:
        made = error.failure
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(made), type=Task | type(made)) == made


@both
@settings(max_examples=500)
@given(data=st.data())
def test_any_value_in_any_field_gives_a_sendable_task_or_refusal(schema, data):
    fields = data.draw(st.dictionaries(st.sampled_from(schema.__struct_fields__), VALUES, max_size=2))
    check_task_or_refusal(schema, json.dumps(LEAST[schema] | fields).encode())


@settings(max_examples=300)
@given(MESSAGES)
def test_any_message_gives_a_sendable_task_or_refusal(message):
    check_task_or_refusal(ChatRequest, json.dumps({"model": "m", "messages": [message]}).encode())


@both
@settings(max_examples=300)
@given(st.integers(0, 70), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from([b'"', b"\\u", b"["]))
def test_any_damage_to_a_body_gives_a_sendable_task_or_refusal(schema, at, cut, patch):
    body = json.dumps(LEAST[schema]).encode()
    check_task_or_refusal(schema, body[:at] + patch + body[at + cut :])
