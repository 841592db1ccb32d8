"""Files and batches, through OpenAI's SDK."""

import asyncio
import json
import os
from functools import partial

import openai
import pytest

from gpupool.protocol.frames import Submit
from gpupool.server.serve import serve
from gpupool.server.store.place import FILES_FOLDER
from tests.server.jobs.calls import JOBS, STALL, control, counted, eventually, new_key, refusal
from tests.server.rig import MODEL, pool, server, until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ON_ONE = STALL | {"only": "one"}


def jsonl(scripts, url=CHAT, **fields):
    def body(text):
        prompt = {"messages": [{"role": "user", "content": text}]} if url == CHAT else {"prompt": text}
        return {"model": MODEL} | prompt | fields

    lines = (
        {"custom_id": f"line\u2028{n}", "method": "POST", "url": url, "body": body(json.dumps(script))}
        for n, script in enumerate(scripts)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def sdk_of(rig):
    return openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key=rig.key, max_retries=0, http_client=rig.http)


async def upload(rig, data, name="in.jsonl"):
    return await sdk_of(rig).files.create(file=(name, data), purpose="batch")


async def start(rig, scripts, url=CHAT, **fields):
    file = await upload(rig, jsonl(scripts, url, **fields))
    return await sdk_of(rig).batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")


async def once(rig, batch, condition):
    return await eventually(lambda: sdk_of(rig).batches.retrieve(batch.id), condition)


async def finished(rig, batch):
    return await once(rig, batch, lambda seen: seen.status in ("completed", "cancelled", "failed"))


async def lines_of(rig, file_id):
    return [json.loads(line) for line in (await sdk_of(rig).files.content(file_id)).text.splitlines()]


def answers(lines):
    return [line["response"]["body"]["choices"][0]["message"]["content"] for line in lines]


def blobs(rig):
    return sorted(path.name for path in (rig.folder / "server" / FILES_FOLDER).glob("*"))


@pytest.fixture
async def rig(tmp_path):
    async with pool(tmp_path) as rig:
        yield rig


async def test_files_are_kept_listed_and_deleted(tmp_path):
    async with server(tmp_path) as rig:
        sdk, name = sdk_of(rig), "../<b>数据.html"
        first, second = await upload(rig, b"one\r\n", name), await upload(rig, b"")
        assert (first.filename, first.bytes, first.purpose, first.object) == (name, 5, "batch", "file")
        assert await sdk.files.retrieve(first.id) == first
        content = (await sdk.files.content(first.id)).response
        assert (content.content, content.headers["content-type"]) == (b"one\r\n", "application/octet-stream")
        assert [file async for file in sdk.files.list(limit=1)] == [second, first]
        assert [file async for file in sdk.files.list(limit=1, order="asc")] == [first, second]
        assert (await sdk.files.list(purpose="batch_output")).data == []
        assert (await sdk.files.delete(first.id)).deleted
        with pytest.raises(openai.NotFoundError):
            await sdk.files.content(first.id)
        assert blobs(rig) == [second.id]


async def test_a_bad_upload_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    for limit, value in {"FILE_BYTES": 1000, "BATCH_LINES": 3, "STORED_BYTES": 1500}.items():
        monkeypatch.setenv(f"GPUPOOL_MAX_{limit}", str(value))
    form = {"Content-Type": "multipart/form-data; boundary=b"}

    async def endless():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        for _ in range(8):
            yield b"x" * 2**16

    def sent(data, purpose="batch"):
        return {"files": {"file": ("a", data)}, "data": {"purpose": purpose}}

    async with server(tmp_path) as rig:
        kept = await upload(rig, b"x" * 1000)
        for options, status, words in [
            (sent(b"x" * 1001), 413, "GPUPOOL_MAX_FILE_BYTES"),
            (sent(b"x" * 10**5), 413, "GPUPOOL_MAX_FILE_BYTES"),
            ({"content": endless(), "headers": form}, 413, "GPUPOOL_MAX_FILE_BYTES"),
            (sent(b"x\n" * 4), 400, "GPUPOOL_MAX_BATCH_LINES"),
            (sent(b"x" * 501), 403, "GPUPOOL_MAX_STORED_BYTES"),
            (sent(b"x", "fine-tune"), 400, "`purpose`"),
            ({"files": {"other": b"x"}}, 400, "`file`"),
            ({"json": {}}, 400, "not a form"),
            ({"content": b"junk", "headers": form}, 400, "cannot be read"),
        ]:
            reply = await rig.http.post("/v1/files", **options)
            assert (reply.status_code, words in reply.text) == (status, True), reply.text
        assert blobs(rig) == [kept.id]


async def test_a_batch_answers_each_line_in_order_in_the_batch_lane(rig):
    scripts = [{"tokens": 1 + n % 7} for n in range(300)]
    batch = await finished(rig, await start(rig, scripts))
    assert (batch.status, batch.error_file_id, batch.expires_at, batch.model) == (
        "completed",
        None,
        None,
        MODEL,
    )
    assert batch.request_counts.model_dump() == {"total": 300, "completed": 300, "failed": 0}
    assert batch.created_at <= batch.completed_at
    lines = await lines_of(rig, batch.output_file_id)
    assert [line["custom_id"] for line in lines] == [f"line\u2028{n}" for n in range(300)]
    assert answers(lines) == [counted(script["tokens"]) for script in scripts]
    assert (
        openai.types.chat.ChatCompletion.model_validate(lines[0]["response"]["body"]).usage.completion_tokens
        == 1
    )
    assert (lines[0]["response"]["status_code"], lines[0]["error"]) == (200, None)
    tasks = [frame.task for frame in rig.bus.frames(Submit)]
    assert ({task.lane for task in tasks}, len({task.sampling.seed for task in tasks})) == ({"batch"}, 300)
    assert (await rig.http.get(JOBS)).json()["data"] == []
    assert blobs(rig) == sorted([batch.input_file_id, batch.output_file_id])


async def test_text_completions_and_the_list_of_batches(rig):
    text = await finished(rig, await start(rig, [{"tokens": 2}], TEXT, n=2, stream=True))
    [line] = await lines_of(rig, text.output_file_id)
    assert [choice["text"] for choice in line["response"]["body"]["choices"]] == [counted(2)] * 2

    fields = {"input_file_id": text.input_file_id, "endpoint": TEXT, "completion_window": "24h"}
    again = partial(sdk_of(rig).batches.create, **fields, extra_headers={"Idempotency-Key": "k"})
    [made] = {batch.id for batch in await asyncio.gather(*(again(metadata={"a": "b"}) for _ in range(4)))}
    with pytest.raises(openai.ConflictError):
        await again()
    listed = [(batch.id, batch.metadata) async for batch in sdk_of(rig).batches.list(limit=1)]
    assert listed == [(made, {"a": "b"}), (text.id, None)]


async def test_a_bad_line_fails_the_batch_before_anything_runs(rig):
    file = await upload(rig, jsonl([{}] * 2) + b"\n{oops\n" + jsonl([{}]))
    batch = await sdk_of(rig).batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    errors = [(error.line, error.code) for error in batch.errors.data]
    assert (batch.status, errors) == ("failed", [(4, "invalid_request"), (5, "duplicate_custom_id")])
    assert batch.request_counts.total == 0
    assert refusal(await rig.http.post(f"/v1/batches/{batch.id}/retry")) == (409, "conflict")
    with pytest.raises(openai.NotFoundError, match="never served"):
        await start(rig, [{}], model="Other/Model")


async def test_progress_results_so_far_cancel_and_retry(rig):
    sdk = sdk_of(rig)
    batch = await start(rig, [{"tokens": 1}, ON_ONE, {"tokens": 3}])
    batch = await once(rig, batch, lambda seen: seen.request_counts.completed == 2)
    progress = batch.model_extra["gpupool"]
    assert (batch.status, progress["running"], progress["waiting_reason"]) == ("in_progress", 1, None)
    assert progress["estimated_seconds_left"] >= 0
    so_far = (await rig.http.get(f"/v1/batches/{batch.id}/results")).text.splitlines()
    assert answers(map(json.loads, so_far)) == [counted(1), counted(3)]
    for url in (f"/v1/files/{batch.input_file_id}", f"/v1/batches/{batch.id}"):
        assert refusal(await rig.http.delete(url)) == (409, "conflict")

    await sdk.batches.cancel(batch.id)
    cancelled = await finished(rig, batch)
    await until(lambda: rig.journal("cancelled"))
    assert (cancelled.status, len(await lines_of(rig, cancelled.output_file_id))) == ("cancelled", 2)
    [left] = await lines_of(rig, cancelled.error_file_id)
    assert (left["custom_id"], left["error"]["code"], left["response"]) == ("line\u20281", "cancelled", None)

    await control(rig, "pause")
    await until(lambda: not rig.dispatcher.ready)
    for _ in range(2):
        waiting = (await rig.http.post(f"/v1/batches/{batch.id}/retry")).json()
        assert (waiting["status"], waiting["output_file_id"], waiting["gpupool"]["queued"]) == (
            "in_progress",
            None,
            1,
        )
        assert waiting["gpupool"]["estimated_seconds_left"] is None
        assert "not lending" in waiting["gpupool"]["waiting_reason"]
    await rig.add_worker("two")
    done = await finished(rig, batch)
    assert (done.status, done.error_file_id) == ("completed", None)
    assert answers(await lines_of(rig, done.output_file_id)) == [counted(1), counted(9), counted(3)]
    assert len(rig.journal("submitted")) == 4
    assert await sdk.batches.cancel(batch.id) == done

    await rig.http.delete(f"/v1/batches/{batch.id}")
    assert (await sdk.batches.list()).data == []


async def test_a_failed_line_goes_to_the_error_file_and_spares_the_others(rig):
    batch = await finished(rig, await start(rig, [{"tokens": 2}, {"fault": "crash"}]))
    assert batch.request_counts.model_dump() == {"total": 2, "completed": 1, "failed": 1}
    assert answers(await lines_of(rig, batch.output_file_id)) == [counted(2)]
    assert [line["error"]["code"] for line in await lines_of(rig, batch.error_file_id)] == ["engine_crashed"]
    await sdk_of(rig).files.delete(batch.input_file_id)
    assert refusal(await rig.http.post(f"/v1/batches/{batch.id}/retry")) == (404, "not_found")
    assert await sdk_of(rig).batches.retrieve(batch.id) == batch


async def test_files_and_batches_are_private_to_their_key(rig):
    batch = await start(rig, [STALL])
    _, other = await new_key(rig)
    file_url, batch_url = f"/v1/files/{batch.input_file_id}", f"/v1/batches/{batch.id}"
    theirs = {"input_file_id": batch.input_file_id, "endpoint": CHAT}
    for method, url in [
        *(("GET", url) for url in (file_url, f"{file_url}/content", batch_url, f"{batch_url}/results")),
        *(("POST", url) for url in (f"{batch_url}/cancel", f"{batch_url}/retry", "/v1/batches")),
        *(("DELETE", url) for url in (file_url, batch_url)),
    ]:
        assert refusal(await rig.http.request(method, url, json=theirs, headers=other)) == (404, "not_found")
    for url in ("/v1/files", "/v1/batches"):
        assert (await rig.http.get(url, headers=other)).json()["data"] == []


async def test_a_batch_goes_on_after_a_restart_and_a_key_may_queue_only_so_many_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPOOL_MAX_QUEUED_LINES", "3")
    async with pool(tmp_path) as rig:
        batch = await start(rig, [{"tokens": 1}, ON_ONE, ON_ONE])
        await once(rig, batch, lambda seen: seen.request_counts.completed == 1)
        with pytest.raises(openai.RateLimitError, match="GPUPOOL_MAX_QUEUED_LINES"):
            await start(rig, [{}] * 2)
    async with server(tmp_path) as rig:
        await rig.add_worker("two")
        done = await finished(rig, batch)
        assert answers(await lines_of(rig, done.output_file_id)) == [counted(1), counted(9), counted(9)]


async def test_retention_erases_ended_batches_and_the_files_that_none_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.server.rig.serve", partial(serve, retention_days=2 / 86400))
    async with pool(tmp_path) as rig:
        running = await start(rig, [STALL])
        await finished(rig, await start(rig, [{}]))
        await until(lambda: blobs(rig) == [running.input_file_id])
        assert [batch.id for batch in (await sdk_of(rig).batches.list()).data] == [running.id]
        assert [file.id for file in (await sdk_of(rig).files.list()).data] == [running.input_file_id]


async def test_retention_erases_old_blobs_that_belong_to_nothing(tmp_path, monkeypatch):
    async with pool(tmp_path) as rig:
        batch = await start(rig, [STALL])
    rewritten = f"file-{batch.id.removeprefix('batch_')}-output-1"
    folder = tmp_path / "server" / FILES_FOLDER
    for name in (batch.input_file_id, rewritten, "notes.txt", "file-orphan"):
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    (folder / "file-uploading").touch()
    monkeypatch.setattr("tests.server.rig.serve", partial(serve, retention_days=1))
    async with server(tmp_path) as rig:
        await until(lambda: "file-orphan" not in blobs(rig))
        await rig.http.get("/v1/files")
    assert blobs(rig) == sorted([batch.input_file_id, rewritten, "notes.txt", "file-uploading"])


async def test_a_key_whose_results_fill_its_room_starts_no_more_until_it_deletes_some(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPOOL_MAX_STORED_BYTES", "1000")
    async with pool(tmp_path) as rig:
        batch = await finished(rig, await start(rig, [{"tokens": 1, "pad": 1000}]))
        again = {"input_file_id": batch.input_file_id, "endpoint": CHAT}
        for reply in (
            await rig.http.post("/v1/batches", json=again),
            await rig.http.post(f"/v1/batches/{batch.id}/retry"),
        ):
            assert (reply.status_code, "GPUPOOL_MAX_STORED_BYTES" in reply.text) == (403, True)
        await sdk_of(rig).files.delete(batch.output_file_id)
        assert (await rig.http.post("/v1/batches", json=again)).status_code == 200


async def test_a_draft_that_cannot_be_removed_does_not_stop_the_server(tmp_path, caplog):
    (draft := tmp_path / "server" / FILES_FOLDER / "stuck.part").mkdir(parents=True)
    os.utime(draft, (0, 0))
    async with server(tmp_path) as rig:
        await until(lambda: "stay until the next sweep" in caplog.text)
        assert (await rig.http.get("/v1/files")).status_code == 200
