"""What the SDK does when a server refuses, hangs, drops a connection or is not gpupool."""

import inspect
import pickle
import subprocess
import sys
import time
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpupool
from gpupool import (
    AsyncClient,
    Client,
    ConfigError,
    JobFailedError,
    RefusedError,
    RequestError,
    UnreachableError,
    WaitTimeoutError,
)
from gpupool.client.session import _seconds
from tests.client.mock_pool import job, refusal


def test_both_clients_have_the_same_calls():
    def calls(kind):
        return {name: inspect.signature(call) for name, call in inspect.getmembers(kind) if name[0] != "_"}

    assert "chat" in calls(Client)
    assert calls(Client) == calls(AsyncClient)
    assert set(gpupool.__all__) == {*gpupool.client.__all__, *gpupool.config.__all__}


def test_the_sdk_imports_no_torch_and_no_server():
    code = "import sys; from gpupool import Client; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "httpx2" in imported
    assert not imported & {"torch", "transformers", "numpy", "fastapi", "sqlalchemy"}


async def test_the_blocking_client_works_inside_an_event_loop(scripted, tmp_path):
    with Client(scripted(job(), job("completed")).url, data_dir=tmp_path) as client:
        assert client.chat("hi").response == "Hello"


def test_a_submission_is_repeated_under_one_idempotency_key(connect, scripted, pauses):
    server = scripted("drop", (b"<html>", 502), refusal(503, "unavailable"), job())
    client = connect(server.url)
    assert client.submit("llm", {}).job_id == "job-1"
    client.submit("llm", {})
    keys = [request.headers["Idempotency-Key"] for request in server.requests]
    assert [keys.count(key) for key in keys] == [4, 4, 4, 4, 1]
    assert pauses == sorted(pauses)
    assert len(pauses) == 3


@pytest.mark.parametrize("fault", ["drop", (b"<html>", 504)])
def test_a_key_that_may_have_been_made_is_not_asked_for_again(connect, scripted, pauses, fault):
    server = scripted(refusal(503, "unavailable"), fault)
    with pytest.raises(RequestError):
        connect(server.url).create_key("ann")
    assert len(server.requests) == 2


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(connect, scripted, pauses, as_date):
    header = formatdate(time.time() + 45, usegmt=True) if as_date else "45"
    connect(scripted(refusal(429, "rate_limited", Retry_After=header), job()).url).get("job-1")
    (pause,) = pauses
    assert (15 if as_date else 45) <= pause <= 45 * 1.25


@given(st.text("0123456789.-+e²٣ :,GMTJanif") | st.just("1 Jan 99999999999999999999 00:00 GMT"))
def test_any_retry_after_is_a_wait_or_nothing(header):
    assert (_seconds(header) or 0) >= 0


@pytest.mark.parametrize(
    "reply",
    [
        refusal(400, "invalid_request"),
        refusal(429, "budget_exceeded"),
        refusal(429, "rate_limited", Retry_After="3600"),
        refusal(503, "unavailable", X_Should_Retry="false"),
        refusal(507, "storage_full"),
    ],
)
def test_a_refusal_that_waiting_will_not_cure_is_raised_at_once(connect, scripted, pauses, reply):
    with pytest.raises(RefusedError) as caught:
        connect(scripted(reply).url).submit("llm", {})
    error, code = pickle.loads(pickle.dumps(caught.value)), reply[0]["error"]["code"]
    assert (str(error), error.status, error.code, pauses) == (f"Because of {code}.", reply[1], code, [])


def test_retries_end(connect, scripted, pauses):
    server = scripted(refusal(503, "overloaded", Retry_After="2"))
    with pytest.raises(RefusedError) as caught:
        connect(server.url, max_retries=2).get("job-1")
    assert (len(server.requests), caught.value.retry_after) == (3, 2)
    server.stop()
    with pytest.raises(UnreachableError, match="Cannot reach"):
        connect(server.url).create_key()
    assert len(pauses) == 2 + 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((b"<html>A web site</html>",), "does not answer as gpupool does"),
        ((b'"\xff"',), "does not answer as gpupool does"),
        ((b"<html>Too large</html>", 413), "proxy"),
        (refusal(401, "invalid_api_key"), "needs a key"),
        ("hang", "did not answer in time"),
    ],
)
def test_errors_name_the_cause(connect, scripted, reply, cause):
    with pytest.raises(RequestError, match=cause):
        connect(scripted(reply).url, max_retries=0, timeout=0.2 if reply == "hang" else 60).get("job-1")


def test_a_redirect_does_not_carry_the_key_away(connect, scripted):
    other = scripted(job())
    with pytest.raises(RefusedError, match=f"moved to {other.url}"):
        connect(scripted((b"", 307, {"Location": other.url})).url, "secret").get("job-1")
    assert not other.requests


def test_an_id_cannot_lead_to_another_route(connect, scripted):
    server = scripted(job())
    client = connect(f"{server.url}/pool/v1")
    for wrong in ("", "..", "../keys/key-1", "x" * 10**5):
        with pytest.raises(RequestError, match="not an id"):
            client.cancel(wrong)
    client.cancel("a?purge=true#\udc80")
    assert [each.path for each in server.requests] == ["/pool/api/v1/jobs/a%3Fpurge%3Dtrue%23%5Cudc80"]


@pytest.mark.parametrize("params", [{"messages": object()}, {"stop": "\ud800"}, {"top_p": float("nan")}])
def test_what_json_cannot_hold_is_not_sent(connect, scripted, params):
    server = scripted(job())
    with pytest.raises(RequestError, match="JSON"):
        connect(server.url).submit("llm", params)
    assert not server.requests


def test_waiting_outlasts_any_number_of_passing_faults(connect, scripted, pauses, caplog):
    faults = ["drop", (b"", 502), refusal(503, "unavailable")] * 4
    server = scripted(job(), *faults, job("running"), job("completed"))
    seen = []
    connect(server.url).wait("job-1", progress=seen.append)
    assert [each.status for each in seen] == ["queued", "running", "completed"]
    assert caplog.text.count("Still waiting") == 1


def test_waiting_for_a_job_that_is_gone_fails(connect, scripted, pauses):
    with pytest.raises(RefusedError, match="not_found"):
        connect(scripted(job(), refusal(404, "not_found")).url).wait("job-1")


@pytest.mark.parametrize(
    ("reply", "cause"), [(job(waiting_reason="All are paused."), "All are paused"), ("drop", "broke")]
)
def test_a_wait_that_runs_out_says_why_and_cancels_nothing(connect, scripted, reply, cause):
    server = scripted(job(), reply)
    with pytest.raises(WaitTimeoutError, match=cause) as caught:
        connect(server.url).chat("hi", timeout=0.05)
    assert caught.value.id == "job-1"
    assert {request.method for request in server.requests} == {"POST", "GET"}


def test_a_silent_server_does_not_outlast_the_wait(connect, scripted, monkeypatch):
    monkeypatch.setattr("gpupool.client.waiting._REPLY_SECONDS", 0.05)
    with pytest.raises(TimeoutError, match="did not answer"):
        connect(scripted("hang").url, timeout=10**6).wait("job-1", timeout=0.05)


@pytest.mark.parametrize(
    ("ended", "code"),
    [
        (job("failed", error={"code": "timeout", "message": "Too slow."}), "timeout"),
        (job("cancelled"), "cancelled"),
    ],
)
def test_a_job_with_no_result_is_an_error(connect, scripted, ended, code):
    with pytest.raises(JobFailedError) as caught:
        connect(scripted(ended).url).chat("hi")
    assert (caught.value.code, caught.value.job_id) == (code, "job-1")


def test_wrong_arguments(tmp_path):
    (tmp_path / "words.pem").write_text("words")
    for options, cause in [
        ({"timeout": 0}, "above 0"),
        ({"pin": "short"}, "43 characters"),
        ({"certificate": tmp_path / "none.pem"}, "Cannot read"),
        ({"certificate": tmp_path / "words.pem"}, "holds no certificate"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Client("https://127.0.0.1", data_dir=tmp_path, **options)
    with pytest.raises(ConfigError, match="has no TLS"):
        Client("127.0.0.1", data_dir=tmp_path, pin="p" * 43)
