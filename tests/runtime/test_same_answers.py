"""Speed never changes the answer, on a real model."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from gpupool.runtime.request import Request, SamplingParams
from tests.runtime.tiny import answers, churn, finish, greedy, reference, running

TOKENS = 24
SEEDED = SamplingParams(
    0.9, 11, top_p=0.95, presence_penalty=0.3, frequency_penalty=0.2, repetition_penalty=1.1
)
QUESTIONS = [
    "Why is the sky blue?",
    "Write a poem about rain. 🌧",
    "Sum up: " + "the tide comes and goes, " * 45,
]


@pytest.fixture(scope="module")
def requests(smol):
    """Greedy ones, then the same prompts seeded. The last prompt is longer than a step."""
    tokenizer = AutoTokenizer.from_pretrained(smol)
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
        for text in QUESTIONS
    ]
    pairs = [(prompt, sampling) for sampling in (SamplingParams(), SEEDED) for prompt in prompts]
    return [Request(n, prompt, TOKENS, sampling) for n, (prompt, sampling) in enumerate(pairs)]


@pytest.fixture(scope="module")
def alone(smol, requests):
    """Each answer alone and cold, on the default path: tuned, with 16-bit weights."""
    with running(smol, prefix_cache=False) as runner:
        assert (runner.info.kernels, runner.info.dtype) == ("tuned", "bfloat16")
        result = [answers(runner, [request])[0] for request in requests]
        assert runner.stats.cache_hits == 0
    return result


@pytest.fixture(scope="module")
def model(smol):
    return reference(smol)


def test_greedy_equals_generate_in_float32(model, requests, alone):
    assert alone[:3] == [greedy(model, request.prompt, TOKENS) for request in requests[:3]]
    assert all(sampled != plain for sampled, plain in zip(alone[3:], alone[:3], strict=True))


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"tuned": False}], ids=str)
def test_float32_weights_and_torch_alone_give_the_same(smol, requests, alone, options):
    with running(smol, **options) as runner:
        assert answers(runner, requests[1::4]) == alone[1::4]  # a greedy one, and the long seeded one


def test_batched_equals_alone_and_cached_equals_cold(smol, requests, alone):
    with running(smol) as runner:
        assert answers(runner, requests) == alone
        again = finish(runner, requests)
    assert [[item.tokens[0] for item in items] for items in again.values()] == alone
    assert [items[0].cached for items in again.values()] == [(len(r.prompt) - 1) // 16 * 16 for r in requests]


def test_preempted_equals_undisturbed(smol, requests, alone):
    short = [0, 1, 3, 4]
    page_bytes = 30 * 2 * 3 * 16 * 64 * 4
    with running(smol, kv_cache_bytes=6 * page_bytes, prefix_cache=False) as runner:
        assert runner.info.context == 6 * 16
        for pair in (short[:2], short[2:]):
            before = runner.stats.preemptions
            assert answers(runner, [requests[n] for n in pair]) == [alone[n] for n in pair]
            assert runner.stats.preemptions > before


def test_resumed_equals_undisturbed(smol, requests, alone):
    with running(smol) as runner:
        resumed = [replace(request, generated=alone[request.id][:10]) for request in requests]
        assert answers(runner, resumed) == [answer[10:] for answer in alone]


def test_prompt_scores_equal_transformers_also_when_the_prompt_is_cached(smol, model, requests):
    prompt = requests[2].prompt
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    with running(smol) as runner:
        finish(runner, [requests[2]])
        [progress] = finish(runner, [Request(9, prompt, 0, logprobs=1, score_prompt=True)])[9]
    assert (progress.tokens, progress.finish) == ((), "length")
    own = expected[range(len(prompt) - 1), prompt[1:]].tolist()
    assert [score.logprob for score in progress.prompt_scores] == pytest.approx(own, abs=2e-3)
    assert [score.top[0][1] for score in progress.prompt_scores] == pytest.approx(
        expected.amax(1).tolist(), abs=2e-3
    )


def test_many_prompts_a_small_pool_and_random_cancels_each_equal_their_solo_run(tiny):
    rng = random.Random(0)
    requests = [
        Request(n, [7] * rng.randrange(50) + [n], rng.randint(1, 40), rng.choice([SEEDED, SamplingParams()]))
        for n in range(60)
    ]
    with running(tiny("llama"), prefix_cache=False) as runner:
        solo = [answers(runner, [request])[0] for request in requests]
    with running(tiny("llama"), kv_cache_bytes=10 * 16384) as runner:
        progress, cancelled = churn(runner, requests, rng, arrivals=0.3, cancels=0.05)
        stats = runner.stats
    got = [[token for item in items for token in item.tokens] for items in progress.values()]
    assert stats.preemptions > 0
    assert stats.cache_hits > 0
    assert stats.pages_in_use == 0
    assert any(0 < len(got[n]) < len(solo[n]) for n in cancelled)
    assert got == [answer[: len(got[n])] if n in cancelled else answer for n, answer in enumerate(solo)]
