"""The Python methods of a language model."""

import asyncio

import pytest

from gpupool.engines import GenerationConfig, GenerationResult, LLMBackend, TaskError
from gpupool.runtime.request import Progress, SamplingParams
from gpupool.runtime.runner import RunnerStats
from tests.engines.scripted import ScriptedRunner
from tests.engines.tiny import EOS, ids

HELLO = [{"role": "user", "content": "a"}]
PROMPT = len("[user]a[reply]") + 1


def test_inference_gives_a_jobs_result(engine, runner):
    runner.script = (*ids("▁Hello", "▁world"), EOS)
    usage = {"prompt_tokens": PROMPT, "completion_tokens": 3, "total_tokens": PROMPT + 3, "cached_tokens": 1}
    result = engine.inference({"messages": HELLO, "stop": None})
    assert result == {"response": "Hello world", "finish_reason": "stop", "usage": usage}


async def test_inference_works_inside_an_event_loop(engine):
    assert engine.inference({"messages": HELLO, "max_tokens": 2})["response"] == "xx"


@pytest.mark.parametrize(
    ("keys", "cap", "temperature"), [({}, 2048, 0.7), ({"max_new_tokens": 5, "temperature": 0}, 5, 0)]
)
async def test_the_defaults_are_a_jobs(start, keys, cap, temperature):
    runner = ScriptedRunner(context=4096)
    runner.script = (EOS,)
    engine = start(runner=runner, **keys)
    engine.inference({"messages": HELLO})
    await engine.generate_async(HELLO)
    used = [
        (r.max_tokens, r.sampling.temperature, r.sampling.top_p, r.sampling.top_k) for r in runner.requests
    ]
    assert used == [(cap, temperature, 0.9, 50)] * 2


async def test_a_generation_config_is_honoured(engine, runner):
    runner.script = ids("a", "b")
    config = GenerationConfig(max_tokens=9, temperature=0, top_p=1, top_k=0, stop_sequences=["b"], seed=0)
    assert await engine.generate_async(HELLO, config) == GenerationResult(
        "a", PROMPT, 2, PROMPT + 2, 1, "stop"
    )
    [request] = runner.requests
    assert (request.max_tokens, request.sampling) == (9, SamplingParams())


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ("hello", "as a dict"),
        ({}, "`messages` is required"),
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "user", "content": b"a"}]}, "bytes"),
        ({"messages": HELLO, "max_token": 1}, "'max_token' is not a param"),
        ({"messages": HELLO, "max_tokens": -1}, "max_tokens"),
        ({"messages": HELLO, "temperature": float("nan")}, "temperature"),
        ({"messages": HELLO, "top_p": "high"}, "top_p"),
        ({"messages": HELLO, "logit_bias": {99999: 1}}, "99999"),
    ],
)
def test_a_bad_param_is_named(engine, params, cause):
    with pytest.raises(TaskError, match=cause):
        engine.inference(params)


async def test_a_batch_keeps_its_order(engine):
    batch = [[{"role": "user", "content": "a" * size}] for size in (3, 1, 2)]
    results = await engine.batch_generate(batch, GenerationConfig(max_tokens=1))
    assert [result.prompt_tokens - PROMPT for result in results] == [2, 0, 1]
    assert await engine.batch_generate([]) == []


async def test_a_failure_in_a_batch_is_raised_without_waiting_for_the_rest(start):
    runner = ScriptedRunner(context=10**9)
    engine, faulty = start(runner=runner), [{"role": "user", "content": "longer"}]
    runner.fault = lambda request: len(request.prompt) > PROMPT and Progress(request.id, error="no luck")
    with pytest.raises(TaskError, match="no luck"):
        await engine.batch_generate([HELLO, faulty], GenerationConfig(max_tokens=10**8))


async def test_breaking_out_of_a_stream_cancels_it(start):
    runner = ScriptedRunner(context=10**9)
    async for piece in start(runner=runner).stream_generate(HELLO, GenerationConfig(max_tokens=10**8)):
        assert piece == "x"
        break
    await asyncio.to_thread(runner.wait_until, lambda: runner.calls.count("cancel"))


async def test_a_stream_that_is_cut_off_raises(start):
    engine = start(runner=ScriptedRunner(context=10**9))
    stream = engine.stream_generate(HELLO, GenerationConfig(max_tokens=10**8))
    await anext(stream)
    engine.unload_model()
    with pytest.raises(TaskError, match="unloaded"):
        [piece async for piece in stream]


def test_an_engine_reports_on_itself(engine, runner):
    tiers = {"device_hits": 0, "ram_hits": 0, "disk_hits": 0}
    assert engine.get_cache_stats() == {"hits": 0, "misses": 0, "hit_rate": 0} | tiers
    runner.stats = RunnerStats(running=2, cache_hits=3, cache_misses=1)
    assert engine.get_cache_stats() == {"hits": 3, "misses": 1, "hit_rate": 0.75} | tiers | {"device_hits": 3}
    assert engine.get_status().items() >= {"loaded": True, "device": "cpu", "running": 2}.items()
    assert engine.backend_type is LLMBackend.NATIVE
    assert engine.get_backend_info().items() >= {"backend": "native", "supports_prefix_caching": True}.items()
