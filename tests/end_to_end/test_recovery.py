"""A stream outlives its worker: real processes, and a real model where the tokens matter."""

import json
from itertools import islice

import openai
import pytest

from gpupool.config.datadir import DataDir
from gpupool.worker.control import request
from tests.end_to_end.pool import MODEL, pool

TOKENS = 150
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
SAMPLED = {
    "temperature": 0.9,
    "top_p": 0.95,
    "seed": 7,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.6,
    "extra_body": {"ignore_eos": True, "repetition_penalty": 1.15},
}


def kill(worker):
    worker.kill()


def pause(worker):
    request(DataDir(worker.data), "pause")


def story(it, model, sampling):
    return it.server.sdk.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Tell me a story about a lighthouse."}],
        max_tokens=TOKENS,
        stream=True,
        stream_options={"include_usage": True},
        **sampling,
    )


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.fixture(scope="module")
def real(tmp_path_factory, smol):
    """A pool where only the newest worker lends, and the answers that nothing disturbed."""
    with pool(tmp_path_factory.mktemp("real"), resume_wait=300, load_wait=300) as it:
        it.add_worker("first", model=smol)
        streams = [story(it, str(smol), sampling) for sampling in (GREEDY, SAMPLED)]
        yield it, [text_of(stream) for stream in streams]


@pytest.mark.parametrize("fault", [kill, pause])
def test_the_text_equals_an_undisturbed_run_greedy_and_sampled(real, smol, fault):
    it, undisturbed = real
    victim, heir = it.workers[-1], f"after-{fault.__name__}"
    streams = [story(it, str(smol), sampling) for sampling in (GREEDY, SAMPLED)]
    openings = [list(islice(stream, 1 + 10)) for stream in streams]  # the role, and then ten tokens
    fault(victim)
    it.add_worker(heir, model=smol)

    assert len(set(undisturbed)) == 2
    for stream, opening, expected in zip(streams, openings, undisturbed, strict=True):
        chunks = [*opening, *stream]
        assert text_of(opening)
        assert text_of(chunks) == expected
        assert [
            choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason
        ] == ["length"]
        assert chunks[-1].usage.completion_tokens == TOKENS
        assert stream.response.headers["X-Gpupool-Route"] == victim.name
        assert chunks[-1].gpupool == {"route": [heir], "recoveries": 1}


def count(it, only):
    """A scripted stream that its worker holds at token 10, and those tokens' text."""
    script = {"tokens": 20, "fault": "stall", "at": 10, "only": only}
    messages = [{"role": "user", "content": json.dumps(script)}]
    stream = it.server.sdk.chat.completions.create(model=MODEL, messages=messages, stream=True)
    return stream, text_of(islice(stream, 1 + 10))


def test_a_frozen_worker_is_replaced_and_serves_again_when_it_wakes(tmp_path):
    with pool(tmp_path, beat=0.1, silence=2.0) as it:
        sleeper = it.add_worker("sleeper")
        stream, opening = count(it, "sleeper")
        it.add_worker("heir")
        sleeper.freeze()
        rest = list(stream)
        assert opening + text_of(rest) == "".join(f"{n} " for n in range(20))
        assert rest[-1].gpupool == {"route": ["heir"], "recoveries": 1}
        sleeper.thaw()
        sleeper.wait_for(lambda: sleeper.journal("cancelled") and sleeper.view["status"] == "online")


@pytest.mark.parametrize(("fault", "reason"), [(kill, "offline"), (pause, "paused")])
def test_with_no_second_worker_the_client_gets_an_error(tmp_path, fault, reason):
    with pool(tmp_path, beat=0.1, resume_wait=0.3) as it:
        only = it.add_worker("only")
        stream, _ = count(it, "only")
        fault(only)
        with pytest.raises(openai.APIError, match=f"The answer broke off.*{reason}"):
            next(stream)
        with pytest.raises(openai.InternalServerError, match=reason) as refusal:
            count(it, "only")
        assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (503, "5")
