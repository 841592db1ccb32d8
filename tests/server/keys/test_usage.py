"""Usage is counted once, whatever befalls the request or the database, and is reported as asked."""

import asyncio
import csv
import io
import json
import threading
from types import SimpleNamespace

import pytest

from gpupool.protocol.events import TaskError
from gpupool.server.keys import ledger, meter
from tests.api.wire import error_of, raw_post
from tests.server.store.locks import locked

COUNTS = ("requests", "prompt_tokens", "completion_tokens", "total_tokens")
ON_BOTH = pytest.mark.parametrize("kind", ["sqlite", "postgresql"])


def table(rows, *labels):
    return [tuple(row[field] for field in (*labels, *COUNTS)) for row in rows]


async def total(server, **query):
    (counts,) = table(await server.usage(group_by="", **query))
    return counts


@ON_BOTH
async def test_usage_divides_by_key_user_and_model(server):
    key = await server.make_key(name="lab")
    await server.ask(key, user="ann", model="QUICK")
    await server.usage()  # so that the next adds to a stored row
    await server.ask(key, user="ann", stream=True)
    await server.ask(key, user="bob", model="smart")
    await server.ask(server.admin_key)
    by_key = table(await server.usage(group_by="key"), "key_id", "key_name", "model")
    assert by_key == [("admin", "admin", None, 1, 5, 3, 8), (key.id, "lab", None, 3, 15, 9, 24)]
    by_model = table(await server.usage(group_by="model"), "model")
    assert by_model == [("Org/Large", 1, 5, 3, 8), ("Org/Small", 3, 15, 9, 24)]
    by_user = await server.usage(group_by="user, key")
    assert table(by_user, "user") == [(None, 1, 5, 3, 8), ("ann", 2, 10, 6, 16), ("bob", 1, 5, 3, 8)]
    assert await server.usage(group_by=["key", "user"]) == by_user
    assert all(row["key_id"] and row["model"] and row["worker_id"] for row in await server.usage())


@ON_BOTH
async def test_each_lender_is_credited_with_its_part_of_an_answer(server):
    server.dispatcher.script = ["w1", "w1", "w2"]
    await server.ask(server.admin_key)
    rows = table(await server.usage(group_by="lender"), "worker_id", "worker_name")
    assert rows == [("w1", "name of w1", 1, 5, 2, 7), ("w2", "name of w2", 0, 0, 1, 1)]


@ON_BOTH
async def test_a_cancelled_or_broken_answer_counts_and_a_refusal_does_not(server):
    server.dispatcher.script = ["w1", "w1", asyncio.Event()]
    body = json.dumps({"model": "quick", "prompt": "Once", "stream": True}).encode()
    async with raw_post(server.url, "/v1/completions", body, key=server.admin_key.key) as reader:
        for _ in range(2):
            await reader.readuntil(b"word")
    await server.until(lambda: server.dispatcher.open == 0)
    assert await total(server) == (1, 5, 2, 7)
    server.dispatcher.script = ["w1", TaskError("unavailable", "Lost.")]
    await server.ask(server.admin_key)
    server.dispatcher.admission = [TaskError("overloaded", "No room.")]
    await server.ask(server.admin_key)
    assert await total(server) == (2, 10, 3, 13)


@ON_BOTH
async def test_a_range_takes_its_first_minute_and_not_its_last(server, monkeypatch):
    for moment in (1_800_000_059, 1_800_000_060, 1_800_000_120):  # 2027-01-15, from 08:00:59 UTC
        with monkeypatch.context() as patch:
            patch.setattr(meter, "time", SimpleNamespace(time=lambda moment=moment: moment))
            await server.ask(server.admin_key)
    for query, requests in [
        ({"since": "2027-01-15T08:01:00Z"}, 2),
        ({"until": "2027-01-15T09:01:00+01:00"}, 1),
        ({"since": 1_800_000_060, "until": "2027-01-15T08:02:00"}, 1),
        ({"since": "2027-01-15", "until": "2027-01-16"}, 3),
        ({"until": "0001-01-01T00:00:00+12:00"}, 0),
    ]:
        assert (await total(server, **query))[0] == requests


@ON_BOTH
async def test_a_wrong_query_is_named(server):
    wrong = [{"group_by": "key,colour"}, {"since": "May"}, {"format": "xls"}, {"since": 9, "until": 8}]
    for query in wrong:
        response = await server.admin.get("/api/v1/usage", params=query)
        assert error_of(response, 400)["param"] == next(iter(query))


@ON_BOTH
async def test_text_stays_text_in_a_spreadsheet(server):
    plain, formulas = ['a,"b"\r\nc', "张三"], ["=1+1", "+1", "-1", "@A1", "\t=1", "\r=1", " =1"]
    key = await server.make_key(name="=A1")
    for user in plain + formulas:
        await server.ask(key, user=user)
    response = await server.admin.get("/api/v1/usage?format=csv&group_by=key,user")
    assert response.headers["content-type"] == "text/csv; charset=utf-8"
    assert response.content.startswith(b"\xef\xbb\xbf")
    head, *rows = csv.reader(io.StringIO(response.content.decode("utf-8-sig"), newline=""))
    assert head == ["key_id", "key_name", "user", *COUNTS]
    users = plain + [f"'{formula}" for formula in formulas]
    assert sorted(rows) == sorted([key.id, "'=A1", user, "1", "5", "3", "8"] for user in users)


async def test_usage_is_written_unasked_and_waits_out_a_lock(start, caplog):
    async with start(interval=0.01, patience=0.02) as server, start() as witness:
        with locked(server.file):
            await server.ask(server.admin_key)
            await server.until(lambda: "kept in memory" in caplog.text)
            await server.ask(server.admin_key)
            assert await total(server) == (0, 0, 0, 0)  # a report lags rather than fails
        async with asyncio.timeout(60):
            while await total(witness) != (2, 10, 6, 16):
                pass


async def test_a_shutdown_waits_for_a_lock_to_write_the_last_usage(start, caplog):
    started, stop = asyncio.Future(), asyncio.Event()

    async def serve():
        async with start(interval=0.01, patience=0.02) as server:
            started.set_result(server)
            await stop.wait()

    serving = asyncio.create_task(serve())
    server = await started
    with locked(server.file):
        await server.ask(server.admin_key)
        stop.set()
        await server.until(lambda: "the last usage" in caplog.text)
    await serving
    async with start() as server:
        assert await total(server) == (1, 5, 3, 8)


async def test_a_shutdown_on_a_full_disk_logs_what_it_could_not_write(start, caplog, monkeypatch):
    async def full(work):
        raise TaskError("storage_full", "The disk is full.")

    async with start() as server:
        await server.ask(server.admin_key)
        monkeypatch.setattr(server.db, "write", full)
    assert "{'admin': 8}" in caplog.text


async def test_a_batch_counts_once_though_its_writer_is_cancelled_and_more_arrives(server, monkeypatch):
    key = await server.make_key(token_budget=17)
    begun, go_on, write = threading.Event(), threading.Event(), ledger._write

    def slow(*arguments):
        begun.set()
        go_on.wait()
        return write(*arguments)

    monkeypatch.setattr(ledger, "_write", slow)
    await server.ask(key)
    settling = asyncio.create_task(server.meter.settle())
    await asyncio.to_thread(begun.wait)
    settling.cancel()
    await server.ask(key)
    go_on.set()
    assert await total(server) == (2, 10, 6, 16)
    assert [(await server.ask(key)).status_code for _ in range(2)] == [200, 429]


@ON_BOTH
async def test_a_batch_counts_once_though_its_commit_was_not_heard_of(server, monkeypatch):
    async def unheard(work):
        await write(work)
        raise TaskError("unavailable", "The connection was lost.")

    write = server.db.write
    await server.ask(server.admin_key)
    with monkeypatch.context() as patch:
        patch.setattr(server.db, "write", unheard)
        await server.meter.settle()
    await server.ask(server.admin_key)
    assert await total(server) == (2, 10, 6, 16)
