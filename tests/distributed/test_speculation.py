"""Engines that draft, whole or as a ring's head, send the events of one that does not."""

import json
from contextlib import ExitStack

import pytest
from transformers import LlamaTokenizer

from gpupool.errors import ModelError
from gpupool.protocol.events import Failed
from gpupool.protocol.tasks import Tool, Tools
from tests.distributed.circle import Circle, is_step, loaded, save_model
from tests.engines.scripted import Sink, chat, make_task, resume, run
from tests.engines.tiny import ID

SEEDED = {"max_tokens": 30, "temperature": 0.9, "seed": 5, "ignore_eos": True}
SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Bergen"]}, "note": {"type": "string", "maxLength": 12}},
        "required": ["city", "note"],
        "additionalProperties": False,
    }
)
TASKS = {
    "greedy": {"max_tokens": 30, "temperature": 0, "ignore_eos": True},
    "n and scores": SEEDED | {"n": 3, "logprobs": 2, "echo": True, "frequency_penalty": 0.5},
    "schema": SEEDED | {"schema": SCHEMA, "max_tokens": 80},
    "call": SEEDED
    | {"tools": Tools((Tool("go", "", SCHEMA),), "required", parallel=False), "max_tokens": 120},
}
PROMPT = chat('Hello world. {"city":"Oslo","note":"Hello world"} <tool_call>\n{"name": "go", "arguments": ')


@pytest.fixture(scope="module")
def plain(folder):
    with loaded(folder, draft_tokens=0) as engine:
        yield engine


@pytest.fixture(scope="module")
def drafting(folder):
    """The whole model, then a head, a stage for the rest, and two more stages for the same layers."""
    with ExitStack() as stack:
        keys = {"draft_tokens": 5, "draft_model_id": str(folder)}
        yield [
            stack.enter_context(loaded(folder, each, **keys)) for each in (None, "0:1", "1:4", "1:2", "2:4")
        ]


def by_choice(answer):
    assert not isinstance(answer.last, Failed)
    return sorted(answer.deltas, key=lambda delta: delta.choice)


@pytest.mark.parametrize("name", TASKS)
def test_every_delta_is_the_plain_one(plain, drafting, name):
    fields = TASKS[name] | {"id": name, "cache_salt": name}
    expected = by_choice(run(plain, PROMPT, **fields))
    with Circle(*drafting[1:3]) as circle:
        for engine in (drafting[0], circle.head):
            before = engine.get_status()["accepted_tokens"]
            assert by_choice(run(engine, PROMPT, **fields)) == expected
            status = engine.get_status()
            assert status["accepted_tokens"] > before
            assert status["draft_acceptance"] == status["accepted_tokens"] / status["drafted_tokens"]
    assert plain.get_status()["drafted_tokens"] == 0


def test_a_stop_string_ends_an_answer_anywhere_in_a_draft(plain, drafting):
    letters = SEEDED | {"logit_bias": {ID[letter]: 50.0 for letter in "abcdefghijklmnop"}}
    text = run(plain, "Hello", **letters).text
    for start in range(3, 10):
        fields = letters | {"stop": (text[start : start + 3],)}
        expected = run(plain, "Hello", **fields)
        assert expected.finish == "stop"
        assert run(drafting[0], "Hello", **fields).deltas == expected.deltas


def test_a_request_can_go_without_drafts(drafting):
    before = drafting[0].get_status()["drafted_tokens"]
    assert len(run(drafting[0], "Hello", speculation=False, **SEEDED).tokens) == 30
    assert drafting[0].get_status()["drafted_tokens"] == before


def test_an_answer_whose_draft_is_lost_with_its_ring_goes_on_in_another(plain, drafting):
    whole, head, stage, *others = drafting
    expected, task, sink, steps = run(plain, "Hello", **SEEDED), make_task("Hello", **SEEDED), Sink(), []

    def lose_the_third_step(sender, hop):
        steps.extend([hop] * (sender == 0 and is_step(hop)))
        return [] if sender == 0 and is_step(hop) and len(steps) == 3 else [hop]

    with Circle(head, stage) as circle:
        circle.tamper = lose_the_third_step
        head.submit(task, sink)
        circle.broken()
    broken = sink.answer(task)
    assert broken.last.code == "interrupted"
    assert 2 < (cut := len(broken.tokens)) < 30
    with Circle(head, *others):
        assert broken.tokens + resume(head, broken, cut).tokens == expected.tokens
    assert broken.tokens + resume(whole, broken, cut).tokens == expected.tokens


def test_only_a_head_loads_the_draft_model(drafting):
    assert [engine._member.model.draft is not None for engine in drafting[1:3]] == [True, False]


@pytest.mark.parametrize("layers", [None, "0:2"])
def test_a_draft_model_with_another_tokenizer_is_refused(folder, tmp_path, layers):
    other = save_model(tmp_path)
    LlamaTokenizer(vocab=ID | {"a": ID["b"], "b": ID["a"]}, merges=[]).save_pretrained(other)
    with (
        pytest.raises(ModelError, match=f"another tokenizer: its token {ID['a']} is 'b', not 'a'"),
        loaded(folder, layers, draft_model_id=str(other), draft_tokens="auto"),
    ):
        pass
