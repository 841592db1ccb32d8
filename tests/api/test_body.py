"""How bodies are read: content types, sizes and faults, over HTTP."""

import codecs
import json

import pytest

from gpupool.api import create_app
from tests.api.scripted import COMPLETION
from tests.api.wire import error_of, raw_post

PATH = "/v1/completions"
BODY = json.dumps(COMPLETION).encode()


@pytest.fixture
def app(service, monkeypatch):
    monkeypatch.setenv("GPUPOOL_MAX_BODY_BYTES", "1000")
    return create_app(service)


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/x-www-form-urlencoded"}])
async def test_any_content_type_and_a_bom_will_do(http, headers):
    for body in (BODY, codecs.BOM_UTF8 + BODY):
        assert (await http.post(PATH, content=body, headers=headers)).status_code == 200


async def test_the_size_limit_is_exact_with_or_without_a_length(http):
    async def chunked(body):
        yield body[:600]
        yield body[600:]

    for send in (bytes, chunked):
        assert (await http.post(PATH, content=send(BODY.ljust(1000)))).status_code == 200
        message = error_of(await http.post(PATH, content=send(BODY.ljust(1001))), 413)["message"]
        assert "1000" in message
        assert "GPUPOOL_MAX_BODY_BYTES" in message


async def test_a_declared_excess_is_refused_before_it_is_sent(url):
    async with raw_post(url, PATH, length=10**12) as reader:
        assert b" 413 " in await reader.readline()


async def test_a_bad_body_gets_a_400_and_starts_no_task(http, service):
    for fault in ({"temperature": float("nan")}, {"prompt": "\ud800"}, {"seed": 2**64}, {"suffix": "x"}):
        response = await http.post(PATH, content=json.dumps(COMPLETION | fault))
        assert [error_of(response, 400)["param"]] == list(fault)
    assert not service.tasks
