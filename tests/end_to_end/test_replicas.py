"""Two real replicas behind nginx, as the docs set them up. The test that kills one comes last."""

import json
import re
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from tests.end_to_end.launch import Server
from tests.end_to_end.pool import Pool, patched
from tests.host.liveness import wait_until
from tests.server.jobs.calls import JOBS, counted, request
from tests.services import free_port, program

DOC = Path(__file__).parents[2] / "docs" / "replicas.md"
TIMING = {"beat": 0.1, "silence": 3, "resume_wait": 0.5}
NEAR, FAR = "Org/Near", "Org/Far"  # served by a worker on the first replica, and by one on the second


@contextmanager
def balancer(folder, port, first, second):
    """It takes the second only while the first is away, so that the test knows where a worker is."""
    (upstream,) = re.findall(r"```nginx\n(.*?)```", DOC.read_text(encoding="utf-8"), re.S)
    upstream = upstream.replace("10.0.0.11:8000", f"127.0.0.1:{first}")
    upstream = upstream.replace("10.0.0.12:8000", f"127.0.0.1:{second} backup")
    paths = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; {paths} {upstream}"
        f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://gpupool; proxy_http_version 1.1;"
        "proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade; } } }"
    )
    with subprocess.Popen(
        [program("nginx", "nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    ) as nginx:
        try:
            wait_until((folder / "nginx.pid").exists)
            yield
        finally:
            nginx.kill()


@pytest.fixture(scope="module")
def it(tmp_path_factory, postgres_server, nats_server):
    folder, port = tmp_path_factory.mktemp("replicas"), free_port()
    database, public = postgres_server.new_database(), f"http://127.0.0.1:{port}"
    words, hosting = ["server", "--port", "0", "--public-url", public], patched("hosting", TIMING)
    (folder / "b").mkdir()
    (folder / "b" / ".env").write_text(f"GPUPOOL_DATABASE_URL={database}\n")
    with ExitStack() as stack:
        a = Server(
            folder / "a", [*words, "--database-url", database, "--nats-url", nats_server.url], None, hosting
        )
        stack.callback(a.kill)
        b = Server(folder / "b", words, {"GPUPOOL_NATS_URL": nats_server.url}, hosting)
        stack.callback(b.kill)
        stack.enter_context(balancer(folder, port, a.wait_ready().port, b.wait_ready().port))
        pool = stack.enter_context(Pool(folder, b, TIMING))
        assert (a.key, pool.invite()["url"]) == (b.key, public)
        near = pool.add_worker("near", url=public, env={"GPU_LLM_MODEL": NEAR}, wait=False)
        far = pool.add_worker("far", env={"GPU_LLM_MODEL": FAR}, wait=False)
        yield SimpleNamespace(a=a, b=b, near=near.wait_ready(), far=far.wait_ready())
        assert "Traceback" not in a.stderr + b.stderr


@pytest.fixture(autouse=True)
def _whole(it, postgres, nats):
    for server in (it.a, it.b):
        server.wait_for(lambda: len(server.sdk.models.list().data) == 2)  # noqa: B023


def counting(server, model, tokens=100):
    """A stream that has begun, and the text that it has given."""
    prompt = json.dumps({"tokens": tokens, "delay": 0.01})
    stream = server.sdk.completions.create(model=model, prompt=prompt, stream=True)
    return stream, next(stream).choices[0].text


def finish(stream, text):
    return text + "".join(chunk.choices[0].text for chunk in stream)


def submit(server, model, **script):
    return server.admin.post(JOBS, json=request(script, {"model": model}))


def show(server, job, **query):
    return server.admin.get(f"{JOBS}/{job['job_id']}", params=query).json()


def test_either_serves_from_the_others_worker_what_is_larger_than_a_bus_message(it):
    prompt = json.dumps({"tokens": 2, "pad": 1_500_000, "filler": "x" * 1_500_000})
    for server, model, worker in (it.a, FAR, "far"), (it.b, NEAR, "near"):
        reply = server.sdk.completions.create(model=model, prompt=prompt)
        assert (reply.gpupool, reply.usage.prompt_tokens) == (
            {"route": [worker], "recoveries": 0},
            len(prompt),
        )
        assert len(reply.choices[0].text) > 3_000_000


def test_while_postgresql_is_away_streams_go_on_new_jobs_get_503_and_running_ones_are_kept(it, postgres):
    job = submit(it.a, FAR, tokens=100, delay=0.01).json()
    wait_until(lambda: show(it.b, job)["worker_id"])
    begun = counting(it.a, FAR)
    postgres.kill()
    for server in (it.a, it.b):
        refused = submit(server, FAR)
        assert (refused.status_code, "Retry-After" in refused.headers) == (503, True)
    assert finish(*begun) == counted(100)
    assert finish(*counting(it.b, NEAR, 3)) == counted(3)
    postgres.start()
    assert show(it.b, job, wait=60)["result"]["response"] == counted(100)


def test_while_nats_is_away_a_stream_finishes_or_fails_and_jobs_run_afterwards(it, nats):
    own, across = counting(it.b, FAR), counting(it.a, FAR, 10**6)
    nats.kill()
    assert finish(*own) == counted(100)
    with pytest.raises(openai.APIError, match="broke off"):
        finish(*across)
    job = submit(it.a, FAR, tokens=3).json()
    nats.start()
    assert show(it.a, job, wait=60)["result"]["response"] == counted(3)


def test_a_lost_replicas_worker_moves_with_its_model_and_its_work_goes_on(it):
    jobs = [submit(it.a, NEAR, tokens=200, delay=0.01).json() for _ in range(3)]
    wait_until(lambda: all(show(it.b, job)["worker_id"] for job in jobs))
    stream, text = counting(it.b, NEAR, 200)
    it.a.kill()
    chunks = list(stream)
    assert (finish(chunks, text), chunks[-1].gpupool["recoveries"]) == (counted(200), 1)
    assert [show(it.b, job, wait=60)["result"]["response"] for job in jobs] == [counted(200)] * 3
    assert len(it.near.journal("loading")) == 1
