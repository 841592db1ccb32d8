"""Refusals, failures halfway, silences and clients that hang up."""

import asyncio
import json
from typing import get_args

import openai
import pytest

from gpupool.api import reply
from gpupool.protocol.events import ErrorCode, TaskError
from tests.api.scripted import CHAT, HELLO
from tests.api.wire import error_of, events, raw_post

PATH = "/v1/chat/completions"
STATUSES = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "model_not_found": 404,
    "engine_error": 500,
    "overloaded": 503,
    "unavailable": 503,
    "timeout": 504,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "rate_limited": 429,
    "budget_exceeded": 429,
    "storage_full": 507,
    "declined": 503,
    "interrupted": 503,
    "engine_crashed": 500,
}
LOST = TaskError("unavailable", "The worker was lost.")

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@streamed_or_not
async def test_a_refusal_gets_its_status_before_any_stream_header(http, service, stream):
    for code in get_args(ErrorCode):
        service.admission = (TaskError(code, "8193 tokens, but 8192 fit.", "messages"),)
        response = await http.post(PATH, json=CHAT | {"stream": stream})
        error = error_of(response, STATUSES[code])
        assert (error["code"], error["param"]) == (code, "messages")
        assert error["message"] == "8193 tokens, but 8192 fit."
        assert ("retry-after" in response.headers) == (response.status_code == 503 or code == "rate_limited")


async def test_any_failure_can_name_its_wait_in_whole_seconds(http, service):
    cases = [(code, 6.2, "7") for code in get_args(ErrorCode)]
    odd = {0: "1", -3: "1", float("nan"): "1", float("inf"): "86400"}
    for code, wait, header in [*cases, *(("declined", *case) for case in odd.items())]:
        service.admission = (TaskError(code, "Not now.", retry_after=wait),)
        assert (await http.post(PATH, json=CHAT)).headers["retry-after"] == header


async def test_the_sdk_does_not_repeat_a_request_that_broke_the_engine(sdk, service):
    service.script = (HELLO[0], TaskError("engine_error", "The engine crashed."))
    with pytest.raises(openai.InternalServerError, match="The engine crashed"):
        await sdk.with_options(max_retries=2).chat.completions.create(**CHAT)
    assert len(service.tasks) == 1


async def test_the_sdk_raises_on_a_failure_mid_stream(sdk, service):
    service.script = (HELLO[0], LOST)
    stream = await sdk.chat.completions.create(**CHAT, stream=True)
    assert [(await anext(stream)).choices[0].delta.content for _ in range(2)] == ["", "Hel"]
    with pytest.raises(openai.APIError, match="The worker was lost"):
        await anext(stream)


@pytest.mark.parametrize(
    ("ending", "status", "code"),
    [((LOST,), 503, "unavailable"), ((), 503, "unavailable"), ((KeyError("secret"),), 500, "internal_error")],
)
async def test_half_an_answer_ends_in_an_error(http, service, caplog, ending, status, code):
    service.script = (HELLO[0], *ending)
    streamed = await http.post(PATH, json=CHAT | {"stream": True})
    assert ("secret" in caplog.text) == (status == 500)
    whole = await http.post(PATH, json=CHAT)
    assert error_of(whole, status)["code"] == code
    assert events(streamed)[-1] == whole.json()
    assert "secret" not in whole.text


async def test_comments_fill_a_silence_and_the_sdk_skips_them(http, sdk, service, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    resume = asyncio.Event()
    service.script = (HELLO[0], resume, HELLO[1])
    stream = await sdk.chat.completions.create(**CHAT, stream=True)
    async with http.stream("POST", PATH, json=CHAT | {"stream": True}) as response:
        async for line in response.aiter_lines():
            if line == ": keep-alive":
                resume.set()
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "Hello"


@streamed_or_not
@pytest.mark.parametrize("accepted", [False, True])
async def test_a_hang_up_leaves_the_task(url, service, caplog, stream, accepted):
    reached = asyncio.Event()
    stall = (reached.set, asyncio.Event())
    if accepted:
        service.script = (HELLO[0], *stall)
    else:
        service.admission = stall
    async with raw_post(url, PATH, json.dumps(CHAT | {"stream": stream}).encode()):
        await reached.wait()
        assert not service.left.is_set()
    await asyncio.wait_for(service.left.wait(), 30)
    assert not caplog.records


@streamed_or_not
async def test_the_service_cleans_up_before_the_reply_ends(http, service, stream):
    await http.post(PATH, json=CHAT | {"stream": stream})
    assert service.left.is_set()


async def test_a_hang_up_during_the_upload_is_no_error(url, http, service, caplog):
    async with raw_post(url, PATH, b'{"model"', length=100):
        await http.get("/health")
    assert (await http.post(PATH, json=CHAT)).status_code == 200
    assert len(service.tasks) == 1
    assert not caplog.records
