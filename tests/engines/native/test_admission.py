"""Which tasks the engine takes, and with what settings."""

import pytest

from gpupool.protocol.events import Failed
from gpupool.protocol.tasks import ChatPrompt, Message
from gpupool.runtime.request import SamplingParams
from tests.engines.scripted import CONTEXT, VOCABULARY, chat, run
from tests.engines.tiny import BOS, write_model


def test_unset_settings_are_resolved(start):
    engine = start(temperature=0.3)
    first, second = (run(engine, (5, 6)).accepted for _ in range(2))
    assert first.prompts == ((5, 6),)
    assert (first.sampling.temperature, first.sampling.max_tokens) == (0.3, CONTEXT - 2)
    assert first.sampling.seed != second.sampling.seed
    assert first.fingerprint == engine.describe().fingerprint


def test_every_setting_reaches_the_runtime_zeros_too(engine, runner):
    settings = {"temperature": 0, "seed": 0, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "logit_bias": {7: 1.0}}
    settings |= {"presence_penalty": 0.2, "frequency_penalty": 0.4, "repetition_penalty": 1.5}
    run(engine, cache_salt="key", logprobs=0, max_tokens=1, **settings)
    [request] = runner.requests
    assert (request.sampling, request.cache_salt, request.logprobs) == (SamplingParams(**settings), "key", 0)


@pytest.mark.parametrize(
    ("owners", "asked", "length"),
    [(None, None, CONTEXT - 4), (5, None, 5), (5, 9, 9), (None, 3, 3), (None, 10**12, CONTEXT - 4)],
)
def test_the_token_cap(start, owners, asked, length):
    answer = run(start(max_new_tokens=owners), (5,) * 4, max_tokens=asked)
    assert (len(answer.tokens), answer.accepted.sampling.max_tokens, answer.finish) == (
        length,
        length,
        "length",
    )


def test_each_prompt_has_its_own_room(engine, runner):
    run(engine, (5,) * 4, (5,) * (CONTEXT - 1))
    assert [request.max_tokens for request in runner.requests] == [CONTEXT - 4, 1]


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        ((5,) * CONTEXT, f"has {CONTEXT},"),
        ((5,) * (CONTEXT + 1), f"has {CONTEXT + 1}."),
        ("x" * CONTEXT, f"has {CONTEXT + 2}."),
        (chat("x" * 30 * CONTEXT), f"more than {2 * CONTEXT}."),
        ("x" * 30_000_000, f"30000000 characters, over the limit of {32 * CONTEXT}."),
        (ChatPrompt((Message("user", ""),) * 500_000), "500000 messages"),
    ],
    ids=range(6),
)
def test_a_prompt_that_leaves_no_room_is_refused_with_both_counts(engine, prompt, count):
    refusal = run(engine, prompt).accepted
    assert refusal.code == "context_length_exceeded"
    assert f"is {CONTEXT} tokens" in refusal.message
    assert count in refusal.message


def test_a_prompt_that_fills_the_window_can_be_scored(engine):
    assert len(run(engine, (5,) * CONTEXT, max_tokens=0, echo=True, logprobs=0).logprobs) == CONTEXT


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ("", {}, "prompt"),
        ((), {}, "prompt"),
        (ChatPrompt(()), {}, "messages"),
        ("\ud83d", {}, "prompt"),
        ((VOCABULARY,), {}, "prompt"),
        ((-1,), {}, "prompt"),
        ("a", {"logit_bias": {99999999: 1}}, "logit_bias"),
        ("a", {"generated": {0: (VOCABULARY,)}}, "generated"),
    ],
    ids=range(8),
)
def test_bad_input_never_reaches_the_runtime(engine, runner, prompt, fields, param):
    refusal = run(engine, "fine", prompt, **fields).accepted
    assert (type(refusal), refusal.code, refusal.param) == (Failed, "invalid_request", param)
    assert runner.requests == []


def test_a_chat_has_only_the_bos_that_its_template_writes(engine):
    assert run(engine, chat("a")).accepted.prompts[0].count(BOS) == 1


def test_a_model_with_no_template_points_to_completions(start, tmp_path):
    engine = start(write_model(tmp_path, template=None), alias="base")
    refusal = run(engine, chat("a")).accepted
    assert refusal.code == "invalid_request"
    assert refusal.message.startswith("base has no chat template")
    assert "/v1/completions" in refusal.message
    assert run(engine, "a", max_tokens=1).text == "x"
