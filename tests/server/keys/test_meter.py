"""A key's limits, as its client meets them."""

import asyncio
import json
from urllib.parse import quote

import openai
import pytest

from gpupool.api.service import Caller
from gpupool.protocol.events import TaskError
from gpupool.protocol.pool_models import ModelView
from gpupool.protocol.tasks import GenerateTask, TextPrompt
from gpupool.server.bus import Catalogue
from gpupool.server.terms import Terms
from tests.api.wire import error_of, raw_post

TASK = GenerateTask("task", "Org/Small", (TextPrompt("Once"),))


async def run_job(server, key, lane="job"):
    async with server.meter.run(TASK, await server.keys.authenticate(key.key), Terms(lane)) as stream:
        async for _ in stream:
            pass


async def test_a_key_past_its_rate_is_told_when_to_return(server):
    key, other = await server.make_key(requests_per_minute=3), await server.make_key(requests_per_minute=3)
    replies = await asyncio.gather(*(server.ask(key) for _ in range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 5
    refusal = await server.ask(key, stream=True)
    assert error_of(refusal, 429)["code"] == "rate_limited"
    assert 1 < int(refusal.headers["retry-after"]) <= 60
    assert "x-should-retry" not in refusal.headers
    assert (await server.ask(other)).status_code == 200


async def test_submitting_costs_a_request_and_running_costs_only_tokens(server):
    key = await server.make_key(requests_per_minute=1, token_budget=16, models=["quick"])
    caller = await server.keys.caller(key.id)
    with pytest.raises(TaskError, match="may not use"):
        await server.meter.admit(caller, "smart")
    await server.meter.admit(caller, "quick")
    with pytest.raises(TaskError, match="1 a minute"):
        await server.meter.admit(caller, None)
    await run_job(server, key, "job")
    await run_job(server, key, "batch")
    for refused in (run_job(server, key), server.meter.admit(caller, None)):
        with pytest.raises(TaskError, match="budget"):
            await refused


async def test_a_key_at_its_concurrency_is_refused_without_spending_its_rate(server):
    key, gate = await server.make_key(max_concurrent=2, requests_per_minute=3), asyncio.Event()
    server.dispatcher.admission = (gate,)
    waiting = [asyncio.create_task(server.ask(key)) for _ in range(2)]
    await server.until(lambda: server.dispatcher.open == 2)
    refusal = await server.ask(key)
    assert "2 at once" in error_of(refusal, 429)["message"]
    assert refusal.headers["retry-after"] == "1"
    gate.set()
    assert [(await reply).status_code for reply in (*waiting, server.ask(key))] == [200] * 3


@pytest.mark.parametrize("stream", [False, True])
async def test_a_slot_comes_back_however_a_request_ends(server, stream):
    key, dispatcher = await server.make_key(max_concurrent=1), server.dispatcher
    body = json.dumps({"model": "quick", "prompt": "Once", "stream": stream}).encode()
    reached = []
    for ending in (TaskError("overloaded", "No room."), RuntimeError(), asyncio.Event()):
        for stage, before in (("admission", []), ("script", ["w1"])):
            reached.clear()
            setattr(dispatcher, stage, [*before, lambda: reached.append(True), ending])
            async with raw_post(server.url, "/v1/completions", body, key=key.key):
                await server.until(lambda: reached)
            await server.until(lambda: dispatcher.open == 0)
            setattr(dispatcher, stage, before)
            assert (await server.ask(key)).status_code == 200


async def test_a_spent_budget_is_final_and_outlasts_a_restart(start):
    async with start() as server:
        key = await server.make_key(token_budget=20)
        await server.ask(key)
        await server.meter.settle()  # what is written and what is not must each count once
        assert [(await server.ask(key)).status_code for _ in range(3)] == [200, 200, 429]
    async with start() as server:
        sdk = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=key.key, http_client=server.admin)
        with pytest.raises(openai.RateLimitError, match="budget of 20") as raised:
            await sdk.chat.completions.create(model="quick", messages=[{"role": "user", "content": "Hi"}])
    assert raised.value.code == "budget_exceeded"
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"


async def test_tokens_count_against_the_budget_while_their_answer_runs(server):
    key, gate, reached = await server.make_key(token_budget=7), asyncio.Event(), asyncio.Event()
    server.dispatcher.script = ["w1", "w1", reached.set, gate, "w1"]
    first = asyncio.create_task(server.ask(key))
    await reached.wait()
    server.dispatcher.script = []
    assert error_of(await server.ask(key), 429)["code"] == "budget_exceeded"
    gate.set()
    assert (await first).json()["usage"]["total_tokens"] == 8


@pytest.mark.parametrize("allowed", ["org/SMALL", "Quick"])
async def test_a_key_sees_and_uses_only_its_models_by_any_name(server, allowed):
    key = await server.make_key(models=[allowed])
    for name in ("Org/Small", "ORG/SMALL", "quick", "QUICK"):
        assert (await server.ask(key, model=name)).status_code == 200
    for name in ("Org/Large", "org/large", "smart", "SMART", "unknown"):
        assert error_of(await server.ask(key, model=name), 403)["param"] == "model"
    headers = {"Authorization": f"Bearer {key.key}"}
    listing = await server.admin.get("/v1/models", headers=headers)
    assert [model["id"] for model in listing.json()["data"]] == ["quick", "Org/Small"]
    error_of(await server.admin.get("/v1/models/smart", headers=headers), 404)


async def test_work_that_waited_does_not_run_once_its_key_is_revoked(server):
    key = await server.make_key()
    caller = await server.keys.caller(key.id)
    await server.keys.revoke(key.id)
    with pytest.raises(TaskError, match="revoked"):
        async with server.meter.run(TASK, caller, Terms("job")):
            pass


async def test_each_key_has_its_own_cache_salt_which_is_not_its_secret(server):
    one, other = await server.make_key(), await server.make_key()
    await server.ask(one, cache_salt=other.id)
    await run_job(server, one)
    await server.ask(other)
    assert [task.cache_salt for task, _ in server.dispatcher.runs] == [one.id, one.id, other.id]
    assert one.key not in repr(server.dispatcher.runs)


async def test_user_and_region_belong_to_one_request(server):
    key = await server.make_key()
    await server.ask(key, {"X-OpenWebUI-User-Id": "ann", "X-Gpupool-Region": "oceania"})
    await server.ask(key, {"X-OpenWebUI-User-Id": "ann", "X-Gpupool-Region": quote("书房")}, user="bob")
    await server.ask(key, {"X-OpenWebUI-User-Id": "Zoë".encode(), "X-Gpupool-Region": b"\xff"}, user="")
    await server.ask(key)
    seen = [(caller.user, caller.region) for _, caller in server.dispatcher.runs]
    assert seen == [("ann", "oceania"), ("bob", "书房"), ("Zoë", "\ufffd"), (None, None)]


async def test_a_user_or_region_that_could_not_be_stored_is_refused(server):
    key = await server.make_key()
    assert (await server.ask(key, user="x" * 256)).status_code == 200
    for text in ("x" * 257, "a\0b"):
        assert error_of(await server.ask(key, user=text), 400)["param"] == "user"
        for header in ("X-OpenWebUI-User-Id", "X-Gpupool-Region"):
            assert error_of(await server.ask(key, {header: quote(text)}), 400)["param"] == header


async def test_a_key_may_use_either_name_of_an_added_model_that_no_worker_holds(server):
    """After a restart, a refusal here would fail the jobs that wait for the model's workers."""
    added = ModelView(model="Org/Away", alias="nick", type="llm", state="loading", added_at=1.0)
    server.dispatcher.pool.catalogue = Catalogue((added,))
    assert server.meter.may_use(Caller("k", models=frozenset({"org/away"})), "Nick")
    assert not server.meter.may_use(Caller("k", models=frozenset({"quick"})), "Nick")
