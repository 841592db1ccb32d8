"""Direct calls, against a scripted server and a scripted worker."""

import pytest

from gpupool import JobFailedError, WaitTimeoutError
from gpupool.client.address import Address
from tests.client.mock_pool import RESULT, job, refusal


def nearest(url, ticket="ticket", expires_in=300):
    known = {"worker_id": "w", "region": "oceania", "models": ["m"]}
    return (known | {"direct_url": url, "ticket": ticket, "expires_in": expires_in},)


def answer(code=None):
    result = None if code else RESULT | {"response": "Direct"}
    return (
        {"success": not code, "result": result, "error": code, "error_code": code, "processing_time_ms": 1},
    )


def test_the_worker_gets_the_ticket_and_never_the_key(connect, scripted):
    worker = scripted(answer())
    server = scripted(nearest(worker.url, "old", 0), nearest(worker.url, "new"))
    client = connect(server.url, "secret")
    assert [client.chat("hi", direct=True, region="oceania").response for _ in range(3)] == ["Direct"] * 3
    assert [each.headers["Authorization"] for each in worker.requests] == ["Bearer old", *["Bearer new"] * 2]
    assert "secret" not in "".join(f"{each.headers}{each.body}" for each in worker.requests)
    assert [each.query for each in server.requests] == ["job_type=llm&region=oceania"] * 2


@pytest.mark.parametrize(
    "fault",
    [
        refusal(401, "invalid_api_key"),
        refusal(503, "overloaded"),
        "drop",
        (b"<html>",),
        answer("interrupted"),
    ],
)
def test_a_worker_that_fails_leaves_the_job_to_the_server(connect, scripted, fault):
    worker = scripted(fault)
    server = scripted(nearest(worker.url), job("completed"))
    assert connect(server.url).chat("hi", direct=True).response == "Hello"
    assert [each.body["params"] for each in worker.requests] == [server.requests[1].body["params"]]


@pytest.mark.parametrize(
    "reply", [refusal(403, "forbidden"), refusal(503, "unavailable"), nearest("ftp://x")]
)
def test_with_no_worker_to_call_the_server_does_it(connect, scripted, pauses, reply):
    assert connect(scripted(reply, job("completed")).url).chat("hi", direct=True).response == "Hello"
    assert not pauses


def test_a_worker_out_of_reach_is_not_tried_for_every_call(connect, scripted):
    worker = scripted("drop")
    client = connect(scripted(nearest(worker.url), job("completed")).url)
    assert [client.chat("hi", direct=True).response for _ in range(2)] == ["Hello"] * 2
    assert len(worker.requests) == 1


def test_a_job_stays_in_its_region(connect, scripted):
    worker = scripted(answer())
    client = connect(scripted(nearest(worker.url), job("completed")).url)
    assert client.chat("hi", direct=True, region="europe-west", allow_cross_region=False).response == "Hello"
    assert not worker.requests


def test_a_distant_server_cannot_send_a_prompt_to_this_machine(connect, scripted, monkeypatch):
    worker = scripted(answer())
    client = connect(scripted(nearest(worker.url), job("completed")).url)
    monkeypatch.setattr(Address, "on_this_machine", False)
    assert client.chat("hi", direct=True).response == "Hello"
    assert not worker.requests


def test_a_fault_of_the_request_is_not_tried_again(connect, scripted):
    server = scripted(nearest(scripted(answer("context_length_exceeded")).url))
    with pytest.raises(JobFailedError, match="context_length_exceeded"):
        connect(server.url).chat("hi", direct=True)
    assert len(server.requests) == 1


def test_no_job_is_queued_once_the_caller_has_given_up(connect, scripted, monkeypatch):
    monkeypatch.setattr("gpupool.client.waiting._REPLY_SECONDS", 0.05)
    server = scripted(nearest(scripted("hang").url))
    with pytest.raises(WaitTimeoutError):
        connect(server.url).chat("hi", direct=True, timeout=0.1)
    assert len(server.requests) == 1
