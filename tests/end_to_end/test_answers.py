"""One real `gpupool up` on a real model, used as its users would."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from gpupool.api.auth import is_public
from tests.end_to_end.launch import ENDLESS, launch
from tests.host.liveness import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions

ALIAS = """It's "Smol" $(echo é)"""
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def up(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    models = [{"model_id": "./absent"}, {"model_id": str(smol), "alias": ALIAS}]
    (folder / "pool.yaml").write_text(json.dumps({"name": "desk", "engines": {"llm": models}}))
    with launch(folder, "--config", "pool.yaml", "--public-url", "https://pool.example") as up:
        yield up.wait_ready()
        assert up.stop(signal.SIGTERM) == 0
        assert "France" not in up.stdout + up.stderr


def answer(up, messages=QUESTION, **options):
    return up.sdk.chat.completions.create(model=ALIAS, messages=messages, max_tokens=16, **options)


def is_working(process):
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    return sum(process.cpu_times()[:2]) > before


def test_the_printed_curl_line_works(up):
    reply = json.loads(subprocess.run(up.curl, shell=True, capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"]
    assert reply["gpupool"] == {"route": ["desk"], "recoveries": 0}
    assert "https://pool.example/v1" in up.stdout


def test_a_model_that_fails_to_load_stops_no_other(up):
    assert "Going on without ./absent" in up.stderr
    assert up.http.get("/ready").status_code == 200
    (worker,) = up.http.get("/api/v1/workers", headers={"X-API-Key": up.key}).json()
    assert (worker["status"], [engine["alias"] for engine in worker["engines"]]) == ("online", [ALIAS])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "seed": 7}])
def test_streamed_equals_whole(up, options):
    pieces = [chunk.choices[0].delta.content or "" for chunk in answer(up, stream=True, **options)]
    assert len(pieces) > 3
    assert "".join(pieces) == answer(up, **options).choices[0].message.content
    assert options["temperature"] or "Paris" in "".join(pieces)


def test_batched_equals_alone(up):
    def ask(seed):
        messages = [{"role": "user", "content": f"Tell me about the number {seed}."}]
        return answer(up, messages, temperature=seed % 2, seed=seed).choices[0].message.content

    with ThreadPoolExecutor(6) as threads:
        batched = list(threads.map(ask, range(6)))
    assert batched == [ask(seed) for seed in range(6)]
    assert len(set(batched)) == 6


def test_usage_counts_cached_tokens_and_the_cache_changes_no_answer(up):
    messages = [{"role": "system", "content": "Be brief and kind. " * 30}, *QUESTION]
    cold, warm = (answer(up, messages, temperature=0) for _ in range(2))
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert 128 <= warm.usage.prompt_tokens_details.cached_tokens < warm.usage.prompt_tokens
    assert warm.choices == cold.choices


def test_an_unknown_model_gives_404_and_any_letter_case_is_known(up):
    assert up.sdk.completions.create(model=ALIAS.upper(), prompt="Hi", max_tokens=1).usage.total_tokens == 2
    with pytest.raises(openai.NotFoundError, match="Smol"):
        up.sdk.completions.create(model="gpt-4", prompt="Hi")


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_stops_the_engine(up, stream):
    (engine,) = up.children()
    wait_until(lambda: not is_working(engine))
    if stream:
        with up.sdk.completions.create(model=ALIAS, stream=True, **ENDLESS) as chunks:
            next(chunks)
            assert is_working(engine)
    else:
        before = engine.cpu_times().user
        with pytest.raises(openai.APITimeoutError):
            up.sdk.completions.create(model=ALIAS, timeout=2, **ENDLESS)
        assert engine.cpu_times().user > before
    wait_until(lambda: not is_working(engine), 20)


def test_every_route_refuses_a_missing_or_wrong_key(up):
    paths = up.http.get("/openapi.json").json()["paths"]
    routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    guarded = {route for route in routes if not is_public(*route)}
    assert routes - guarded == {("GET", "/health"), ("GET", "/ready")}
    assert ("GET", "/api/v1/workers") in guarded
    wrong = [{}, {"Authorization": f"Bearer {up.key}x"}, {"X-API-Key": up.key[:-1]}, {"X-API-Key": b"\xff"}]
    for method, path in guarded:
        assert [up.http.request(method, path, headers=each).status_code for each in wrong] == [401] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_only_the_engines_process_loads_torch(up):
    (engine,) = up.children()
    assert "libtorch" in Path(f"/proc/{engine.pid}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{up.process.pid}/maps").read_text()


def test_a_killed_engine_comes_back_and_the_stream_goes_on(up):
    slow = {"ignore_eos": True, "speculation": False}  # with drafts, the answer could end before the kill
    request = {"prompt": "Once", "max_tokens": 100, "temperature": 0, "extra_body": slow}
    with up.sdk.completions.create(model=ALIAS, stream=True, **request) as stream:
        chunks = [next(stream)]
        up.children()[0].kill()
        chunks += stream
    assert chunks[-1].gpupool["recoveries"] == 1
    undisturbed = up.sdk.completions.create(model=ALIAS, **request)
    assert "".join(chunk.choices[0].text for chunk in chunks) == undisturbed.choices[0].text
