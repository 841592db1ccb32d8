"""What `/metrics` and `/ready` say, and the id that follows a request."""

import asyncio
import json
import logging
import re

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpupool.protocol.events import Delta, Output, TaskError
from gpupool.protocol.frames import Submit
from gpupool.server.dispatch.tally import Course, Tally
from tests.server.batches.test_api import finished, lines_of, start
from tests.server.jobs.calls import STALL, control, ended, new_key, submit
from tests.server.rig import MODEL, pool, server, stalled, task, until

TEXT = "/v1/completions"


async def scrape(rig):
    """Gives a function that sums the samples of a name which have those labels."""
    families = text_string_to_metric_families((await rig.http.get("/metrics")).raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        named = [each for each in samples if each.name == f"gpupool_{name}"]
        assert named, name
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    return total


def ask(model=MODEL, **script):
    return {"model": model, "prompt": json.dumps(script)}


async def test_answers_queues_and_recoveries_are_counted(tmp_path):
    async with server(tmp_path) as rig:
        await rig.add_worker(max_batch=1)
        await rig.http.post(TEXT, json=ask(tokens=5, prompt=40))
        await rig.http.post(TEXT, json=ask('no "such"\nmodel'))
        total = await scrape(rig)
        assert total("tasks_total", model=MODEL, lane="live", outcome="completed") == 1
        assert total("tasks_total", model="", outcome="model_not_found") == 1
        assert (total("prompt_tokens_total"), total("generated_tokens_total")) == (40, 5)
        assert total("first_token_seconds_count") == 1
        assert 1 <= total("token_gap_seconds_count") <= 4  # steps that pile up are one delivery
        assert total("queue_wait_seconds_sum") < total("first_token_seconds_sum") < total("task_seconds_sum")
        assert total("http_requests_total", handler="create_completion", status="404") == 1
        assert (total("workers", status="online"), total("model_engines", model=MODEL)) == (1, 1)

        async with rig.run(stalled(at=1, only="one")) as stream:
            outputs = aiter(stream)
            await anext(outputs)
            waiting = asyncio.create_task(rig.outcome(task(tokens=1)))
            await submit(rig, region="mars", allow_cross_region=False)
            total = await scrape(rig)
            assert total("generated_tokens_total") == 6  # before the answer's end
            assert (total("tasks_running", lane="live"), total("tasks_waiting", lane="live")) == (1, 1)
            assert (total("jobs_queued", lane="job"), total("recoveries_total")) == (1, 0)
            await rig.add_worker("two")
            await control(rig, "pause")
            await anext(outputs)
        await waiting
        total = await scrape(rig)
        assert (total("recoveries_total"), total("tasks_total", outcome="cancelled")) == (1, 1)
        assert (total("workers", status="paused"), total("tasks_waiting")) == (1, 0)


@pytest.mark.parametrize(("claimed", "hits"), [((16, 32), 16), ((-5, -5), 0), ((99, 99), 40)])
def test_a_prompt_is_cached_only_as_far_as_all_its_choices_found_it(claimed, hits):
    course = Course(tally := Tally(), replace(task(), n=2))
    deltas = (Delta(choice, finish="stop", cached=cached) for choice, cached in enumerate(claimed))
    course.passed_on(Output(tuple(deltas), last=True))
    course.ended(40, None)
    for name, value in (("queries", 40), ("hits", hits)):
        labels = {"model": "", "lane": "live"}
        assert tally.registry.get_sample_value(f"gpupool_prefix_cache_{name}_total", labels) == value


async def test_only_the_admin_scrapes_and_a_lost_database_does_not_stop_that(tmp_path, monkeypatch):
    async def lost(work):
        raise TaskError("unavailable", "It does not answer.")

    async with server(tmp_path) as rig:
        assert (await rig.http.get("/metrics", headers=(await new_key(rig))[1])).status_code == 403
        assert (await scrape(rig))("database_up") == 1
        monkeypatch.setattr(rig.server.jobs.db, "read", lost)
        assert (await scrape(rig))("database_up") == 0


async def test_a_requests_id_comes_back_and_reaches_the_worker(tmp_path, caplog):
    def sent():
        return rig.bus.frames(Submit)[-1].task.request_id

    caplog.set_level(logging.INFO, "gpupool.trace")
    async with pool(tmp_path) as rig:
        reply = await rig.http.post(TEXT, json=ask(secret="prompt"), headers={"X-Request-Id": "mine/1"})
        assert reply.headers["x-request-id"] == sent() == "mine/1"
        for unfit in (b"", b"two words", b"x" * 201, "é".encode()):
            reply = await rig.http.post(TEXT, json=ask(tokens=1), headers={"X-Request-Id": unfit})
            assert re.fullmatch(r"req_\w{32}", sent())
            assert reply.headers["x-request-id"] == sent()
        refused = await rig.http.get("/v1/models", headers={"Authorization": "", "X-Request-Id": "nobody"})
        assert (refused.status_code, refused.headers["x-request-id"]) == (401, "nobody")

        await rig.http.delete(f"/api/v1/keys/{rig.key}")
        await ended(rig, await submit(rig, headers={"X-Request-Id": "of-a-job"}))
        assert sent() == "of-a-job"
        [line] = await lines_of(rig, (await finished(rig, await start(rig, [{}]))).output_file_id)
        assert sent() == line["response"]["request_id"]

    lines = [(each.message, each.fields) for each in caplog.records if each.name == "gpupool.trace"]
    mine = {message: fields for message, fields in lines if fields["request_id"] == "mine/1"}
    assert [*mine] in (
        ["worker.started", "task.accepted", "worker.ended", "task.ended", "request.ended"],
        ["worker.started", "worker.ended", "task.accepted", "task.ended", "request.ended"],
    )
    assert (mine["task.ended"]["generated_tokens"], mine["request.ended"]["status"]) == (16, 200)
    assert "secret" not in str(lines)
    assert rig.key not in str(lines)


async def test_draining_finishes_an_upload_and_a_job_and_turns_the_balancer_away(tmp_path):
    async def ready(**query):
        return await rig.http.get("/ready", params=query)

    async def slow_form():
        yield b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nuser_data\r\n'
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nfirst '
        await rest_of_form.wait()
        yield b"second\r\n--b--\r\n"

    async with server(tmp_path) as rig:
        assert [(await ready(need_model=need)).status_code for need in (True, False)] == [503, 200]
        await rig.add_worker()
        rest_of_form, form = asyncio.Event(), {"Content-Type": "multipart/form-data; boundary=b"}
        upload = asyncio.create_task(rig.http.post("/v1/files", content=slow_form(), headers=form))
        parked = await submit(rig, region="mars", allow_cross_region=False)
        running = await submit(rig, STALL | {"only": "one"})
        await until(lambda: rig.journal("submitted"))
        waits = [asyncio.create_task(ended(rig, job)) for job in (running, parked)]
        await rig.add_worker("two")

        draining = asyncio.create_task(rig.server.drain(600))
        refusal = await ready(need_model=False)
        assert (refusal.status_code, refusal.headers["connection"]) == (503, "close")
        assert (await scrape(rig))("draining") == 1
        await control(rig, "pause")  # the job goes on at the other worker
        assert (await waits[0])["status"] == "completed"
        assert "is kept" in (await waits[1])["error"]["message"]
        assert not draining.done()
        rest_of_form.set()
        assert (await upload).json()["bytes"] == len("first second")
        await draining
