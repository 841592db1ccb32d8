"""A worker's direct routes."""

import json
import re
import signal
import socket
from contextlib import ExitStack

import httpx2
import openai
import pytest

from gpupool.worker.direct.listener import MAX_CONNECTIONS
from tests.end_to_end.pool import MODEL, pool
from tests.worker.direct.rig import (
    OWNER_KEY,
    QUICK,
    add_direct_worker,
    bearer,
    chat,
    connect,
    infer,
    send_and_read_nothing,
)

STALL = {"tokens": 9, "fault": "stall", "at": 2}


@pytest.fixture(scope="module")
def shared_pool(tmp_path_factory):
    with pool(tmp_path_factory.mktemp("pool"), **QUICK, unread=2) as it:
        yield it


@pytest.fixture(scope="module")
def worker(shared_pool):
    return add_direct_worker(shared_pool, "café")


def sdk(worker):
    return openai.OpenAI(
        base_url=f"{worker.url}/v1", api_key=OWNER_KEY, max_retries=0, http_client=worker.http
    )


def test_health_is_public_and_nothing_else_is(worker, shared_pool):
    with httpx2.Client(base_url=worker.url, trust_env=False) as stranger:
        assert stranger.get("/health").json() == {
            "status": "healthy",
            "worker_id": worker.id,
            "worker_status": "idle",
            "supported_types": ["llm"],
        }
        paths = stranger.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths.keys() - {"/health"} for method in paths[path]]
        assert {"/status", "/inference", "/v1/chat/completions"} < paths.keys()
        for key in (shared_pool.server.key, OWNER_KEY[:-1], "gpt-x.y"):
            for headers in ({}, bearer(key), {"X-API-Key": "é".encode()}):
                assert {stranger.request(*route, headers=headers).status_code for route in routes} == {401}


def test_openai_routes(worker):
    client = sdk(worker)
    assert [(card.id, card.max_model_len) for card in client.models.list()] == [(MODEL, 99)]
    whole = client.chat.completions.with_raw_response.create(**chat(MODEL.upper(), tokens=3))
    assert whole.headers["X-Gpupool-Route"] == "caf%C3%A9"
    assert whole.parse().choices[0].message.content == "0 1 2 "
    stream = client.chat.completions.create(**chat(tokens=600), stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text.split() == list(map(str, range(600)))


def test_inference_gives_a_jobs_result(worker):
    params = chat(None, tokens=2)
    reply = infer(worker, params).json()
    prompt = len(params["messages"][0]["content"])
    usage = {"prompt_tokens": prompt, "completion_tokens": 2, "total_tokens": prompt + 2, "cached_tokens": 0}
    assert (reply["success"], reply["error"]) == (True, None)
    assert reply["result"] == {"response": "0 1 ", "finish_reason": "length", "usage": usage}
    assert isinstance(reply["processing_time_ms"], int)


@pytest.mark.parametrize(
    ("params", "body", "status", "words"),
    [
        (chat(), {"type": "poetry"}, 400, "They are: llm"),
        (chat() | {"max_token": 1}, {}, 400, "max_token"),
        ({}, {}, 400, "messages"),
        (chat(), {"timeout_seconds": 0}, 400, "timeout_seconds"),
        (chat("other"), {}, 404, MODEL),
    ],
)
def test_a_wrong_job_is_refused(worker, params, body, status, words):
    reply = infer(worker, params, **body)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


def test_a_job_past_its_time_fails_and_stops(worker):
    reply = infer(worker, chat(**STALL), timeout_seconds=0.3)
    assert (reply.status_code, reply.json()["success"], reply.json()["error_code"]) == (200, False, "timeout")
    worker.wait_for(lambda: worker.journal("submitted")[-1] in worker.journal("cancelled"))


def test_a_crash_is_a_failed_job_and_the_next_waits_for_the_engine(worker):
    reply = infer(worker, chat(tokens=5, fault="crash", at=2))
    assert (reply.status_code, reply.json()["success"], reply.json()["result"]) == (200, False, None)
    assert "engine" in reply.json()["error"]
    assert infer(worker, chat(tokens=1)).json()["success"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/inference", {"type": "llm", "params": chat(**STALL)}),
        ("/v1/chat/completions", chat(**STALL)),
        ("/v1/chat/completions", chat(**STALL) | {"stream": True}),
    ],
)
def test_a_client_that_hangs_up_stops_its_task(worker, path, body):
    client, task = send_and_read_nothing(worker, path, body)
    with client:
        status = worker.http.get("/status").json()
        assert (status["status"], status["current_job"], status["accepting_jobs"]) == ("busy", task, True)
        assert worker.http.get("/health").json()["worker_status"] == "busy"
    worker.wait_for(lambda: task in worker.journal("cancelled"))
    status = worker.http.get("/status").json()
    assert (status["status"], status["current_job"]) == ("idle", None)


def test_a_client_that_reads_nothing_times_out_alone(worker):
    loads = worker.journal("loading")
    body = chat(tokens=10**6, pad=2000) | {"stream": True}
    client, task = send_and_read_nothing(worker, "/v1/chat/completions", body)
    with client, client.makefile("rb") as unread:
        assert infer(worker, chat(tokens=3)).json()["result"]["response"] == "0 1 2 "
        worker.wait_for(lambda: task in worker.journal("cancelled"))
        ending = next(line for line in unread if line.startswith(b'data: {"error"'))
    assert json.loads(ending[5:])["error"]["code"] == "timeout"
    assert worker.journal("loading") == loads


def test_silent_connections_make_way_for_requests(worker):
    busy, task = send_and_read_nothing(worker, "/v1/chat/completions", chat(**STALL))
    with busy, ExitStack() as stack:
        silent = [stack.enter_context(connect(worker)) for _ in range(MAX_CONNECTIONS)]
        assert silent[0].recv(1) == b""
        assert infer(worker, chat(tokens=1)).json()["success"]
        assert worker.http.get("/status").json()["current_job"] == task


def test_the_owners_rules_hold_and_the_server_is_not_needed(tmp_path):
    with pool(tmp_path, **QUICK) as it:
        worker = add_direct_worker(it, GPU_MAX_CONCURRENT_JOBS="1")
        it.server.kill()
        stream = sdk(worker).chat.completions.create(**chat(**STALL), stream=True)
        full = infer(worker, chat())
        assert (full.status_code, full.headers["Retry-After"]) == (503, "1")
        assert not worker.http.get("/status").json()["accepting_jobs"]

        assert worker.command("pause").returncode == 0
        with pytest.raises(openai.APIError, match="stopped lending"):
            list(stream)
        paused = infer(worker, chat())
        assert (paused.status_code, "Retry-After" in paused.headers) == (503, True)
        assert not worker.http.get("/status").json()["accepting_jobs"]

        assert worker.command("resume").returncode == 0
        stream = sdk(worker).chat.completions.create(**chat(**STALL), stream=True)
        assert worker.stop(signal.SIGTERM) == 0
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_a_port_in_use_or_a_useless_url_stops_the_worker_with_the_fix(shared_pool):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for name, value, key in (
            ("GPU_DIRECT_PORT", str(taken.getsockname()[1]), "direct.port"),
            ("GPU_DIRECT_PUBLIC_URL", "ftp://lab.test", "direct.public_url"),
        ):
            env = {"GPU_DIRECT_ENABLED": "1", "GPU_DIRECT_PORT": "0", name: value}
            worker = shared_pool.add_worker(env=env, wait=False)
            assert worker.process.wait(60) == 1
            assert re.match(f"error: .*{key}", worker.stderr.splitlines()[-1])
