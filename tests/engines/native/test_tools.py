"""Schemas, calls and reasoning in the engine, with a model that wishes for a text and obeys its masks."""

import json
import random
import threading
from typing import Literal

import pydantic
import pytest
from msgspec.structs import replace

from gpupool.api.generation import gather
from gpupool.engines.native.admission import admit
from gpupool.engines.native.choice import Choice
from gpupool.engines.native.model import TextModel
from gpupool.engines.text.dialects import MARKERS
from gpupool.engines.text.grammar import MAX_SCHEMA_VALUES
from gpupool.engines.text.matchers import LLMatcher
from gpupool.engines.text.tokenizer import Tokenizer
from gpupool.protocol.events import Delta, TaskError
from gpupool.protocol.tasks import ChatPrompt, Message, Picture, TokenPrompt, Tool, ToolCall, Tools
from gpupool.runtime.request import Progress
from tests.engines.scripted import CONTEXT, PATIENCE, Sink, chat, make_task, run
from tests.engines.text.replies import FAMILIES, MAY_THINK, NOW, OPENS_THINKING, WEATHER, Reply, reply_of
from tests.engines.tiny import EOS, ids, sentencepiece

STRICT = replace(WEATHER, strict=True)
OSLO = {"city": "Oslo", "days": 2}
ANSWER = json.dumps(OSLO)
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ANSWER}}}\n</tool_call>'
CLOSED = json.dumps(json.loads(WEATHER.parameters) | {"additionalProperties": False})


class Forecast(pydantic.BaseModel, extra="forbid", strict=True):
    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=9)


def load(template, special=True):
    """Markers are special tokens, or else text over several."""
    inner = sentencepiece(template)
    markers = [marker for marker in sorted(MARKERS) if "think" not in marker.lower() or marker in template]
    inner.add_tokens(markers if special else [], special_tokens=True)
    return TextModel("tiny", Tokenizer(inner), frozenset({EOS}), 2**15, len(inner) + 8, "", 0.0, None)


MODELS = {name: load(template, special=False) for name, template in FAMILIES.items()}
MODELS |= {f"{name}, special": load(template) for name, template in FAMILIES.items()}
THINKERS = {
    "may": load(MAY_THINK),
    "opens": load(OPENS_THINKING),
    "opens as text": load(OPENS_THINKING, False),
}


def answer(model, wish="", seed=0, **fields):
    """Each token is the longest allowed that goes on with `wish`. Once there is none, chance decides."""
    task = make_task(chat("Hi"), **({"max_tokens": 400} | fields))
    accepted = admit(task, model)
    choice, chance = Choice(0, task, accepted, model), random.Random(seed)
    spellings, rest = model.tokenizer.matchers.spellings, wish.encode()
    tokens, deltas = [], []
    while not choice.finish:
        mask = choice.request.mask
        allowed = mask.allowed(tokens).nonzero()[0].tolist() if mask else range(len(spellings))
        wished = [t for t in allowed if t < len(spellings) and spellings[t] and rest.startswith(spellings[t])]
        if wished:
            tokens.append(max(wished, key=lambda token: len(spellings[token])))
            rest = rest[len(spellings[tokens[-1]]) :]
        else:
            tokens.append(EOS if EOS in allowed else chance.choice(allowed))
            rest = b""
        deltas += choice.advance(Progress(0, (tokens[-1],)))
    for cut in range(1, len(tokens), 7):
        check_resumed(model, task, accepted, tokens[:cut], deltas[cut:])
    return deltas


def check_resumed(model, task, accepted, delivered, expected):
    prompts = (TokenPrompt(accepted.prompts[0], chat=True),)
    task = replace(task, prompts=prompts, generated={0: tuple(delivered)})
    choice = Choice(0, task, admit(task, model), model)
    assert [choice.advance(Progress(0, delta.tokens))[0] for delta in expected] == expected


def refusal(**fields):
    with pytest.raises(TaskError) as raised:
        answer(MODELS["hermes"], **fields)
    assert raised.value.failure.code == "invalid_request"
    return raised.value.failure


@pytest.mark.parametrize("seed", range(5))
def test_any_draw_under_a_schema_follows_it_even_with_ignore_eos(seed):
    whole = gather(answer(MODELS["no tools"], seed=seed, schema=CLOSED, ignore_eos=True))
    assert (whole.finish, whole.text[0]) == ("stop", "{")
    Forecast.model_validate_json(whole.text)


@pytest.mark.parametrize(
    ("thinker", "prefill", "ending", "expected"),
    [
        ("may", "Hello", "[reply]Hello", Reply(" worldb")),
        ("opens", "Hello", "<think></think>\n\nHello", Reply(" worldb")),
        ("opens", "<think>Hello", "[reply]<think>Hello", Reply("b", reasoning="world")),
    ],
)
def test_a_reply_goes_on_from_its_prefill(thinker, prefill, ending, expected):
    model = THINKERS[thinker]
    assert model.tokenizer.template.render(chat("Hi").messages, prefill=prefill).endswith(ending)
    whole = reply_of(answer(model, " world</think>b", prefill=prefill))
    assert whole._replace(text=whole.text.replace("</think>", "")) == expected


def test_whitespace_cannot_go_on():
    whole = gather(answer(MODELS["no tools"], '{"city":' + " " * 300, schema=CLOSED))
    assert (whole.finish, "  " in whole.text) == ("stop", False)


def test_a_schema_may_demand_the_name_of_a_special_token():
    assert gather(answer(MODELS["no tools"], schema='{"const": "é</s>"}')).text == '"é</s>"'


@pytest.mark.parametrize("family", MODELS)
def test_a_named_call_follows_its_schema_and_streams(family):
    deltas = answer(MODELS[family], "No.", tools=Tools((NOW, WEATHER), "required", "weather", parallel=False))
    whole = gather(deltas)
    ((call,), pieces) = whole.calls, [piece for delta in deltas for piece in delta.calls]
    Forecast.model_validate_json(call.arguments)
    assert (whole.text, call.name, whole.finish) == ("", "weather", "tool_calls")
    assert len(pieces) > 10


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_two_calls_in_the_templates_own_form(family, choice):
    model = MODELS[family]
    dialect = model.tokenizer.template.dialect or MODELS["hermes"].tokenizer.template.dialect
    wish = dialect.write([ToolCall("", "weather", ANSWER), ToolCall("", "now", "{}")])
    deltas = answer(model, wish, tools=Tools((STRICT, NOW), choice))
    assert (reply_of(deltas), deltas[-1].finish) == (
        Reply("", (("weather", OSLO), ("now", {}))),
        "tool_calls",
    )


@pytest.mark.parametrize(
    "wish",
    [
        'Well.\n<tool_call>{"name": "weather", "arguments": {"city": "Bergen"}}',
        "Well.\n[TOOL_CALLS]weather[ARGS]{}",
    ],
)
def test_a_strict_call_is_bound_from_where_its_arguments_begin(wish):
    deltas = answer(MODELS["hermes, special"], wish, tools=Tools((STRICT,)))
    written = b"".join(MODELS["hermes, special"].tokenizer.spell(d.tokens[0]) for d in deltas[:-1]).decode()
    assert written.startswith("Well.")
    Forecast.model_validate_json(written[written.rindex("{") :])


def test_a_strict_call_that_slips_past_the_guide_is_checked():
    wish = '{"arguments": {\n"city": "Oslo", "days": 2}, "name": "weather"}'
    assert reply_of(answer(MODELS["hermes"], wish, tools=Tools((STRICT,)))).calls == (("weather", OSLO),)
    wish = wish.replace("Oslo", "Bergen")
    assert reply_of(answer(MODELS["hermes"], wish, tools=Tools((STRICT,)))) == Reply(wish)


@pytest.mark.parametrize("family", ["hermes", "llama", "mistral list, special"])
def test_with_tools_and_a_schema_the_model_may_call_or_answer(family):
    model, fields = MODELS[family], {"tools": Tools((WEATHER,)), "schema": CLOSED}
    wish = model.tokenizer.template.dialect.flagged().write([ToolCall("", "weather", ANSWER)])
    assert reply_of(answer(model, wish, **fields)) == Reply(calls=(("weather", OSLO),))
    assert reply_of(answer(model, ANSWER, **fields)) == Reply(ANSWER)


@pytest.mark.parametrize(
    ("choice", "text", "arguments"), [("auto", CALL[:50], []), ("required", "", ['{"cit'])]
)
def test_the_cap_ends_a_call_in_length(choice, text, arguments):
    whole = gather(answer(MODELS["hermes"], CALL, tools=Tools((WEATHER,), choice), max_tokens=50))
    assert whole.finish == "length"
    assert whole.text.startswith(text)
    assert [call.arguments[:5] for call in whole.calls] == arguments


def test_with_no_tool_to_call_a_call_is_text():
    assert reply_of(answer(MODELS["hermes"], CALL, tools=Tools((WEATHER,), "none"))) == Reply(CALL)


def test_call_ids_come_from_the_task():
    found = [
        gather(answer(MODELS["hermes"], CALL, tools=Tools((WEATHER,)), id=id)).calls[0].id for id in "aab"
    ]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize("thinker", THINKERS)
@pytest.mark.parametrize(
    ("fields", "wish", "reply"),
    [
        ({}, "Yes", Reply("Yes")),
        ({"schema": CLOSED}, ANSWER, Reply(ANSWER)),
        ({"tools": Tools((WEATHER,), "required")}, CALL, Reply(calls=(("weather", OSLO),))),
    ],
    ids=["free", "schema", "call"],
)
def test_thinking_comes_apart_and_is_not_bound(thinker, fields, wish, reply):
    thought = ("<think>\n" if thinker == "may" else "") + "So {x}.\n</think>\n\n"
    assert reply_of(answer(THINKERS[thinker], thought + wish, **fields)) == reply._replace(
        reasoning="So {x}."
    )


def test_with_thinking_off_the_template_says_so_and_the_answer_starts_at_once():
    model = THINKERS["may"]
    (prompt,) = admit(make_task(chat("Hi"), thinking=False), model).prompts
    assert b"".join(map(model.tokenizer.spell, prompt)).rstrip().endswith(b"</think>")
    Forecast.model_validate_json(gather(answer(model, "<think>Hm", thinking=False, schema=CLOSED)).text)


@pytest.mark.parametrize(
    ("feature", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"$ref": "#/$defs/missing"}, "/$defs/missing"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "unsatisfiable"),
        ({"anyOf": [{}] * MAX_SCHEMA_VALUES}, f"limit of {MAX_SCHEMA_VALUES}"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_feature(feature, named):
    schema = json.dumps({"type": "object", "properties": {"x": feature}, "required": ["x"]})
    failure = refusal(schema=schema)
    assert (named in failure.message, failure.param) == (True, "response_format")
    for tools in (Tools((NOW, Tool("odd", "", schema)), "required"), Tools((Tool("odd", "", schema, True),))):
        failure = refusal(tools=tools)
        assert (named in failure.message, "'odd'" in failure.message, failure.param) == (True, True, "tools")


def test_the_deepest_schema_allowed_leaves_the_engine_standing(engine):
    links = MAX_SCHEMA_VALUES // 52
    chain = {f"a{links}": {}}
    for i in range(links):
        chain[f"a{i}"] = json.loads('{"items":' * 50 + f'{{"$ref": "#/$defs/a{i + 1}"}}' + "}" * 50)
    schema = json.dumps({"$defs": chain, "$ref": "#/$defs/a0"})
    assert run(engine, schema=schema, max_tokens=1).finish == "length"


def test_others_are_answered_while_a_schema_compiles(engine, monkeypatch):
    compiling, answered = threading.Event(), threading.Event()

    def slow(*arguments, **options):
        compiling.set()
        answered.wait(2 * PATIENCE)
        return LLMatcher(*arguments, **options)

    monkeypatch.setattr("gpupool.engines.text.matchers.LLMatcher", slow)
    task, sink = make_task(schema=CLOSED, max_tokens=1), Sink()
    engine.submit(task, sink)
    assert compiling.wait(PATIENCE)
    assert run(engine, max_tokens=3).text == "xxx"
    answered.set()
    assert sink.answer(task).finish == "length"


def test_a_token_that_breaks_the_grammar_fails_that_task_alone(engine):
    assert run(engine, schema=CLOSED).last.code == "engine_error"
    assert run(engine, max_tokens=1).finish == "length"


def test_a_count_generates_nothing_even_past_the_window(engine, runner):
    counted = run(engine, chat("a" * 5 * CONTEXT), count_only=True)
    assert len(counted.accepted.prompts[0]) > 5 * CONTEXT
    assert (counted.deltas, runner.requests) == ([Delta(0, finish="length")], [])


def test_the_stop_string_that_ended_an_answer_is_named(engine, runner):
    runner.script = ids("a<", "EN", "D>b")
    assert run(engine, stop=("x", "<END>")).deltas[-1].stop_text == "<END>"


def test_a_text_model_refuses_pictures(engine):
    failure = run(engine, ChatPrompt((Message("user", "This?", pictures=(Picture(b"file", 0),)),))).last
    assert (failure.code, "reads only text" in failure.message) == ("invalid_request", True)
