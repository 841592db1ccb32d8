"""Drawing tokens: their distribution, and what a seeded draw may depend on."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gpupool.runtime.device import CPU
from gpupool.runtime.noise import draw_key, gumbel_noise
from gpupool.runtime.request import Request, SamplingParams
from gpupool.runtime.sampler import SAMPLER_VERSION, choose, sample
from gpupool.runtime.sequence import Sequence


def sequence(prompt=(0,), generated=(), choice=0, logprobs=None, mask=None, **sampling):
    params = SamplingParams(**sampling)
    return Sequence(
        Request(0, prompt, 99, params, choice=choice, generated=generated, logprobs=logprobs, mask=mask)
    )


def chosen(logits, sequences):
    return choose(torch.as_tensor(logits).repeat(len(sequences), 1), sequences).tolist()


@pytest.mark.parametrize("counter", ["seed", "choice", "position"])
def test_draws_follow_the_softmax_along_each_counter(counter):
    logits, draws = torch.tensor([2.0, 1.0, 0.0, -1.0, 1.5]), 2000
    varied = {
        "seed": lambda n: {"seed": n},
        "choice": lambda n: {"choice": n},
        "position": lambda n: {"prompt": [0] * (n + 1)},
    }
    tokens = chosen(logits, [sequence(temperature=1.5, **varied[counter](n)) for n in range(draws)])
    expected = (logits / 1.5).softmax(0) * draws
    chi_squared = ((torch.tensor(tokens).bincount(minlength=5) - expected) ** 2 / expected).sum()
    assert chi_squared < 18.5  # the 0.999 quantile at four degrees of freedom


def test_the_noise_is_gumbel_across_a_large_vocabulary():
    first, second = gumbel_noise([draw_key(0, 0, 0), draw_key(0, 0, 1)], 200_000, CPU)
    assert float(first.mean()) == pytest.approx(np.euler_gamma, abs=0.01)
    assert float(first.var()) == pytest.approx(math.pi**2 / 6, abs=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.01


def test_seeded_draws_change_only_with_the_sampler_version():
    sequences = [sequence(temperature=1, seed=seed) for seed in (0, 1, -1, 2**63 - 1)]
    assert (SAMPLER_VERSION, chosen(torch.zeros(1000), sequences)) == (1, [683, 718, 557, 43])


@given(
    st.integers(0, 12),
    st.sampled_from([0.01, 0.5, 0.9, 1.0]),
    st.sampled_from([0.0, 0.2, 1.0]),
    st.integers(0, 99),
)
def test_filters_keep_what_transformers_keeps(top_k, top_p, min_p, seed):
    logits = torch.randn(1, 10, generator=torch.Generator().manual_seed(seed))
    kept = logits / 0.8
    for warper in (TopKLogitsWarper(top_k or 10), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        kept = warper(None, kept)
    filtered = [sequence(temperature=0.8, seed=n, top_k=top_k, top_p=top_p, min_p=min_p) for n in range(40)]
    assert chosen(logits, filtered) == chosen(kept, [sequence(temperature=1, seed=n) for n in range(40)])


def test_a_row_does_not_depend_on_its_neighbours():
    logits = torch.randn(500, generator=torch.Generator().manual_seed(0))
    settings = [
        {},
        {"temperature": 1},
        {"temperature": 2, "top_k": 3},
        {"temperature": 1, "top_p": 0.7},
        {"temperature": 1, "min_p": 0.4},
    ]
    sequences = [sequence(seed=seed, **setting) for seed in range(20) for setting in settings]
    assert chosen(logits, sequences) == [chosen(logits, [alone])[0] for alone in sequences]


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({}, 0),
        ({"temperature": 1e-300}, 0),
        ({"temperature": 2, "top_p": 0}, 0),
        ({"logit_bias": {3: 100, 0: -100}}, 3),
        ({"prompt": [0], "repetition_penalty": 1.5}, 1),
        ({"prompt": [0], "presence_penalty": 2, "frequency_penalty": 2}, 0),
        ({"generated": [0, 0], "presence_penalty": 0.6}, 0),
        ({"generated": [0, 0], "frequency_penalty": 0.6}, 1),
        ({"generated": [2, 2], "frequency_penalty": -2}, 2),
    ],
)
def test_penalties_and_bias(settings, token):
    assert chosen([4.0, 3.0, 1.0, -5.0], [sequence(**settings)]) == [token]


def test_a_mask_sees_the_answer_so_far():
    class Successor:
        def allowed(self, generated):
            return np.arange(4) == generated[-1] + 1

    assert chosen([9.0, 0, 0, 0], [sequence(generated=[1], mask=Successor(), temperature=1)]) == [2]


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_fail_their_own_row_alone(temperature):
    logits = torch.tensor([[0, math.nan], [0, 50.0]])
    broken, healthy = sample(
        logits, [sequence(temperature=temperature, top_p=0.5, logprobs=1) for _ in range(2)]
    )
    assert "not finite" in broken.error
    assert (broken.tokens, healthy.tokens) == ((), (1,))


def test_scores_are_the_models_own_whatever_the_sampling():
    logits = torch.tensor([[1.0, 3.0, 2.0]])
    expected = logits.log_softmax(1)[0].tolist()
    [progress] = sample(logits, [sequence(logprobs=2, temperature=0.5, logit_bias={0: 100})])
    assert progress.scores == ((expected[0], ((1, expected[1]), (2, expected[2]))),)
