"""What reaches each kind of server, and what is made of its replies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.engines import GenerationConfig
from gpupool.engines.servers.run import _in_step
from gpupool.engines.text.stops import StopStrings
from gpupool.protocol.events import Delta
from gpupool.protocol.tasks import ChatPrompt, Message, Picture, Tool, ToolCall, Tools
from tests.engines.scripted import chat, resume, run
from tests.engines.servers.mock_backend import CONTEXT, PROMPT

HELLO = chat("Hello")
SETTINGS = {
    "temperature": 0,
    "top_p": 0.5,
    "top_k": 7,
    "min_p": 0.1,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.3,
    "repetition_penalty": 1.1,
    "ignore_eos": True,
}
WEATHER = Tools((Tool("weather", "Tells it", '{"type":"object"}', strict=True),))


def asked(server):
    """The last request for an answer."""
    return next(body for _, body in reversed(server.requests) if body and body.get("stream"))


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def call(index, arguments, name=None, **more):
    return chunk(tool_calls=[{"index": index, "function": {"name": name, "arguments": arguments}, **more}])


@pytest.mark.parametrize("backend", ["vllm", "sglang", "openai"])
async def test_the_python_methods_work(attach, backend):
    engine, question = attach(backend), [{"role": "user", "content": "Hello"}]
    usage = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7, "cached_tokens": 2}
    whole = {"response": "One two three four", "finish_reason": "stop", "usage": usage}
    assert engine.inference({"messages": question}) == whole
    assert [piece async for piece in engine.stream_generate(question)] == ["One", " two", " three", " four"]
    short = await engine.batch_generate([question] * 2, GenerationConfig(max_tokens=2))
    assert [(each.text, each.finish_reason) for each in short] == [("One two", "length")] * 2
    assert engine.get_cache_stats() == {"hits": 8, "misses": 4, "hit_rate": 2 / 3}
    assert engine.get_backend_info()["backend"] == engine.backend_type == backend


@pytest.mark.parametrize("schema", [None, '{"type":"array"}'])
@pytest.mark.parametrize("backend", ["vllm", "sglang", "openai"])
def test_every_setting_reaches_the_server(attach, server, backend, schema):
    more = {"max_tokens": 3, "seed": 11, "stop": ("END",), "logit_bias": {5: -2.0}}
    run(attach(backend), HELLO, **SETTINGS, **more, schema=schema, cache_salt="key-1")
    body = asked(server)
    sent = body.get("sampling_params", body)
    assert {name: sent[name] for name in SETTINGS} == SETTINGS
    assert (sent["stop"], sent["logit_bias"]) == (["END"], {"5": -2.0})
    cap, seed = ("max_tokens", "seed") if sent is body else ("max_new_tokens", "sampling_seed")
    assert (sent[cap], sent[seed]) == (3, 11)
    assert body.get("cache_salt") == (None if backend == "openai" else "key-1")
    assert not schema or body["response_format"]["json_schema"]["schema"] == {"type": "array"}


@pytest.mark.parametrize(("backend", "top_k"), [("vllm", 0), ("sglang", -1), ("openai", "absent")])
def test_a_setting_that_is_off_is_not_left_to_the_servers_default(attach, server, backend, top_k):
    assert run(attach(backend, temperature=0.3), HELLO).finish == "stop"
    sent = asked(server).get("sampling_params", asked(server))
    assert (sent.get("top_k", "absent"), sent["top_p"], sent["temperature"]) == (top_k, 1, 0.3)


@pytest.mark.parametrize("incremental", [False, True])
def test_sglang_may_repeat_its_whole_answer_in_each_frame(attach, server, incremental):
    server.incremental = incremental
    answer = run(attach("sglang"), HELLO)
    assert (answer.texts, answer.tokens) == (server.pieces, (100, 101, 102, 103))


def test_each_choice_has_its_own_seed(attach, server):
    answer = run(attach("vllm"), "a", "b", n=2, seed=-1, echo=True)
    assert sorted(body["seed"] for body in server.bodies("/v1/completions")) == [0, 0, 2**31 - 1, 2**31 - 1]
    texts = ["".join(delta.text for delta in answer.deltas if delta.choice == choice) for choice in range(4)]
    assert texts == [f"{prompt}One two three four" for prompt in "aabb"]


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_an_answer_goes_on_from_any_of_its_events(attach, server, backend):
    server.pieces = ["a", "", "é", " <", "b", " c<", "EN", "D>d", "e"]
    engine = attach(backend)
    whole = run(engine, HELLO, stop=("<END>",))
    assert (whole.text, whole.finish, whole.deltas[-1].stop_text) == ("aé <b c", "stop", "<END>")
    assert whole.accepted.resumable
    for count in range(1, len(whole.deltas)):
        rest = resume(engine, whole, sum(len(delta.tokens) for delta in whole.deltas[:count]), chat=True)
        assert rest.texts == whole.texts[count:]


@given(st.lists(st.text("ab<>", max_size=3), max_size=8), st.lists(st.text("ab<>", min_size=1, max_size=3)))
async def test_ids_never_run_ahead_of_their_text(pieces, stops):
    async def deltas():
        for token, text in enumerate(pieces):
            yield Delta(0, (token,), text)
        yield Delta(0, finish="length")

    *early, last = [delta async for delta in _in_step(deltas(), StopStrings(stops))]
    assert all(delta.text == "".join(pieces[token] for token in delta.tokens) for delta in early)
    at_once = StopStrings(stops)
    assert "".join(delta.text for delta in (*early, last)) == at_once.push("".join(pieces)) + at_once.flush()


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_the_window_is_checked_and_the_cap_clamped(attach, server, backend):
    engine = attach(backend)
    refusal = run(engine, (1,) * (CONTEXT + 1)).last
    assert (refusal.code, "64 tokens, but the prompt has 65" in refusal.message) == (
        "context_length_exceeded",
        True,
    )
    server.pieces = ["x"] * 100
    answer = run(engine, HELLO, max_tokens=1000)
    assert (answer.finish, len(answer.tokens)) == ("length", CONTEXT - len(PROMPT) - (backend == "sglang"))


@pytest.mark.parametrize("backend", ["vllm", "openai"])
def test_a_prompt_can_be_only_counted(attach, backend):
    answer = run(attach(backend), HELLO, count_only=True)
    assert (len(answer.accepted.prompts[0]), answer.deltas) == (3, [Delta(0, finish="length")])


def test_tools_and_their_results_pass_through(attach, server):
    history = (
        Message("user", "Weather?"),
        Message("assistant", "", tool_calls=(ToolCall("c1", "weather", "{}"),)),
        Message("tool", "rain", tool_call_id="c1"),
    )
    server.chunks = [call(0, "", "weather", id="c2"), call(0, "{}"), chunk("stop")]
    answer = run(
        attach("vllm"), ChatPrompt(history), tools=Tools(WEATHER.offered, "required", "weather", False)
    )
    body = asked(server)
    assert body["tools"][0]["function"] == {
        "name": "weather",
        "description": "Tells it",
        "parameters": {"type": "object"},
        "strict": True,
    }
    assert (body["tool_choice"]["function"], body["parallel_tool_calls"]) == ({"name": "weather"}, False)
    assert body["messages"][1]["tool_calls"][0]["id"] == body["messages"][2]["tool_call_id"] == "c1"
    assert (answer.finish, answer.accepted.resumable) == ("tool_calls", False)


@pytest.mark.parametrize(
    "chunks",
    [
        [call(0, "{", "f", id="a"), call(1, "[", "g", id="b"), call(0, "}"), call(1, "]")],
        [call(0, {}, "f", id="a"), call(0, [], "g", id="b")],
        [call(3, "{", "f"), call(3, "}", "f"), call(4, "[]", "g")],
    ],
    ids=["interleaved", "one index", "no ids"],
)
def test_calls_come_out_numbered_and_in_turn(attach, server, chunks):
    server.chunks = [*chunks, chunk("tool_calls")]
    pieces = [piece for delta in run(attach("openai"), HELLO, tools=WEATHER).deltas for piece in delta.calls]
    assert [(piece.index, piece.name) for piece in pieces if piece.id] == [(0, "f"), (1, "g")]
    assert "".join(piece.arguments for piece in pieces) == "{}[]"


def test_a_server_gets_one_system_message_since_many_templates_take_no_more(attach, server):
    roles = ("system", "system", "user", "system")
    run(attach("openai"), ChatPrompt(tuple(map(Message, roles, "ABCD"))))
    assert asked(server)["messages"] == [
        {"role": "system", "content": "A\n\nB"},
        {"role": "user", "content": "C\n\nD"},
    ]


def test_what_a_server_would_drop_is_refused_by_name(attach, server):
    server.knows_tools = False
    assert run(attach("sglang"), HELLO, tools=WEATHER).last.param == "tools"
    assert run(attach("openai"), HELLO, tools=Tools(WEATHER.offered, "required")).last.param == "tool_choice"
    assert "cannot continue" in run(attach("openai"), HELLO, prefill="Well").last.message
    assert run(attach("vllm"), "Hello", echo=True, logprobs=1).last.param == "echo"


def test_a_model_that_thinks_is_parsed_by_its_server(attach, server):
    server.thinks = True
    server.chunks = [chunk(reasoning="Hm"), chunk(reasoning_content="m."), chunk("stop", content="Yes")]
    answer = run(attach("vllm"), HELLO, thinking=True)
    assert ([delta.reasoning for delta in answer.deltas], answer.text) == (["Hm", "m.", ""], "Yes")
    assert asked(server)["chat_template_kwargs"]["enable_thinking"] is True
    run(attach("openai"), HELLO, thinking=False)
    assert asked(server)["reasoning_effort"] == "none"


def test_a_server_that_refuses_the_thinking_switch_is_asked_without_it_from_then_on(attach, server):
    server.unknown_key, engine = "reasoning_effort", attach("openai")
    assert [run(engine, HELLO, thinking=False).text for _ in range(2)] == ["One two three four"] * 2
    assert ["reasoning_effort" in body for body in server.bodies("/v1/chat/completions")] == [
        True,
        False,
        False,
    ]


def test_pictures_keep_their_places_and_the_server_counts_them(attach, server):
    engine = attach("vllm", images=True)
    answer = run(engine, ChatPrompt((Message("user", "AB", pictures=(Picture(b"\x89PNG", 1),)),)))
    before, picture, after = asked(server)["messages"][0]["content"]
    assert (before["text"], after["text"]) == ("A", "B")
    assert picture["image_url"]["url"] == "data:image/png;base64,iVBORw=="
    assert (engine.describe().sees, answer.deltas[-1].prompt_tokens) == (True, 3)


def test_a_release_that_cannot_tokenise_still_answers(attach, server):
    server.tokenizer = False
    answer = run(attach("sglang"), HELLO)
    assert (answer.text, answer.accepted.resumable) == ("One two three four", False)
