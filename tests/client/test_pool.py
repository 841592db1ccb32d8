"""The SDK against a real server, with a self-signed certificate, and a scripted worker."""

import json
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from uuid import uuid4

import pytest

from gpupool import BadBatchError, Client, GpupoolError, JobFailedError, RefusedError, UnreachableError
from gpupool.config.datadir import DataDir
from tests.client.lines import STALL, batch_file
from tests.end_to_end.pool import MODEL, pool
from tests.host.liveness import wait_until

PAGE = Path(__file__).parents[2] / "docs" / "sdk.md"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with pool(tmp_path_factory.mktemp("pool"), "--tls", "auto") as it:
        it.add_worker("one", env={"GPU_DIRECT_ENABLED": "true", "GPU_DIRECT_PORT": "0"})
        yield it


@pytest.fixture
def admin(shared, connect):
    return connect(data_dir=shared.server.data)


@pytest.fixture
def client(shared, admin, connect):
    """With a key of its own, so that it sees no other test's work."""
    return connect(api_key=admin.create_key().key, data_dir=shared.server.data)


def says(text):
    return {"messages": [{"role": "user", "content": text}]}


def test_the_examples_run(shared, monkeypatch, capsys):
    monkeypatch.setenv("GPUPOOL_URL", shared.server.url)
    monkeypatch.setenv("GPUPOOL_API_KEY", shared.server.key)
    monkeypatch.setenv("GPUPOOL_PIN", DataDir(shared.server.data).pin())
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec("\n".join(examples), {"__name__": "example"})
    printed = capsys.readouterr().out
    assert printed.count("18 19 ") == 7
    assert all(part in printed for part in ("completed 0 1 ", "Oslo 0 1 ", "403 forbidden"))


def test_a_self_signed_server_is_trusted_only_by_its_pin_or_certificate(shared, connect, pauses, tmp_path):
    server = shared.server
    with pytest.raises(UnreachableError, match="GPUPOOL_PIN"):
        connect(server.url, server.key).workers()
    with pytest.raises(UnreachableError, match="not the pinned one"):
        connect(server.url, server.key, pin="p" * 43).workers()
    assert not pauses
    (tmp_path / "pool.pem").write_text(ssl.get_server_certificate(("127.0.0.1", server.port)))
    assert connect(server.url, server.key, certificate=tmp_path / "pool.pem").workers()[0].name == "one"


def test_the_chat_command_names_the_pin_that_it_lacks_and_finds_the_local_one(shared):
    assert (
        "GPUPOOL_PIN"
        in shared.workers[0].command("chat", "hi", env={"GPUPOOL_URL": shared.server.url}).stderr
    )
    assert shared.command("chat", "hi").stdout.startswith("0 1 ")


def test_chat(client):
    result = client.chat("hello", max_tokens=3, priority=2)
    assert (result.response, result.finish_reason, result.usage.completion_tokens) == ("0 1 2 ", "length", 3)
    assert [(job.status, job.priority) for job in client.jobs()] == [("completed", 2)]
    with pytest.raises(RefusedError, match="temperature") as caught:
        client.chat("hello", temperature=-1)
    assert caught.value.status == 400
    with pytest.raises(JobFailedError) as caught:
        client.chat(STALL, timeout_seconds=0.1)
    assert caught.value.code == "timeout"


def test_a_direct_call_leaves_no_job_and_a_limited_key_falls_back(shared, admin, client, connect):
    assert client.nearest().worker_id == shared.workers[0].id
    assert client.chat("hello", max_tokens=2, direct=True).response == "0 1 "
    assert client.jobs() == []
    limited = connect(api_key=admin.create_key(token_budget=1000).key, data_dir=shared.server.data)
    assert limited.chat("hello", max_tokens=2, direct=True).response == "0 1 "
    assert len(limited.jobs()) == 1


def test_submit_get_cancel_and_purge(client):
    job_id = client.submit("llm", says(STALL), idempotency_key="clé: 1").job_id
    assert client.submit("llm", says(STALL), idempotency_key="clé: 1").job_id == job_id
    assert not client.get(job_id).ended
    client.cancel(job_id)
    assert client.wait(job_id).status == "cancelled"
    client.cancel(job_id, purge=True)
    with pytest.raises(RefusedError) as caught:
        client.get(job_id)
    assert caught.value.code == "not_found"


def test_threads_share_a_client(shared):
    with Client(data_dir=shared.server.data) as client, ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda count: client.chat("hi", max_tokens=count), range(1, 17))
        assert [result.usage.completion_tokens for result in results] == [*range(1, 17)]


def test_a_batch_gives_its_results_so_far(client, tmp_path):
    path = batch_file(tmp_path / "données.jsonl", "one", STALL, "three", completions=True)
    sent = []
    batch = client.submit_batch(path, metadata={"a": "b"}, progress=lambda *counts: sent.append(counts))
    assert sent[-1] == (path.stat().st_size,) * 2
    wait_until(lambda: client.get_batch(batch.id).request_counts.completed == 2, 60)
    assert [line.custom_id for line in client.batch_results(batch.id)] == ["line-1", "line-3"]
    client.cancel_batch(batch.id)
    assert client.wait_batch(batch.id).status == "cancelled"
    assert not client.retry_batch(batch.id).ended
    client.cancel_batch(batch.id)
    client.wait_batch(batch.id)
    assert [each.metadata for each in client.batches()] == [{"a": "b"}]
    client.delete_batch(batch.id)
    assert client.batches() == []


def test_files_are_listed_over_several_pages(client, tmp_path, monkeypatch):
    monkeypatch.setattr("gpupool.client.session._PAGE_ITEMS", 2)
    path = batch_file(tmp_path / 'é "a".jsonl', "one")
    ids = [client.upload_file(path).id for _ in range(5)]
    assert client.file_content(ids[0]) == path.read_bytes()
    client.delete_file(ids.pop())
    assert sorted(file.id for file in client.files()) == sorted(ids)


def test_bad_files(client, tmp_path):
    path = batch_file(tmp_path / "bad.jsonl", "one")
    path.write_text(path.read_text() + "\n{broken\n[]\n")
    with pytest.raises(BadBatchError, match="Line 3") as caught:
        client.submit_batch(path)
    assert [error.line for error in caught.value.errors] == [3, 4]
    for wrong, cause in ((tmp_path / "none", "Cannot read"), (tmp_path, "not a file")):
        with pytest.raises(GpupoolError, match=cause):
            client.submit_batch(wrong)


def test_keys_and_usage(shared, admin, connect):
    name, end = uuid4().hex, datetime.now().replace(microsecond=0) + timedelta(days=1)
    made = admin.create_key(name, models=MODEL, expires_at=end, max_concurrent=2)
    assert (made.models, made.expires_at, made.max_concurrent) == ((MODEL,), end.astimezone(), 2)
    user = connect(api_key=made.key, data_dir=shared.server.data)
    user.chat("hello", max_tokens=5)
    (row,) = [row for row in admin.usage(("key", "lender")) if row.key_name == name]
    assert (row.worker_name, row.completion_tokens) == ("one", 5)
    assert admin.usage("key", since=end) == []
    admin.revoke_key(made.id)
    keys = admin.keys()
    assert next(key.status for key in keys if key.name == name) == "revoked"
    assert admin.audit_log(limit=1)[0].subject == made.id
    with pytest.raises(RefusedError, match="refused the key"):
        user.jobs()


def test_invites_workers_and_queue(admin):
    assert admin.create_invite(guest=True, expires_in_seconds=60).guest
    assert [(each.name, each.loaded_models) for each in admin.workers()] == [("one", [MODEL])]
    assert sum(region.workers for region in admin.queue()) == 1


def test_a_wait_rides_out_a_restart_of_the_server(shared, caplog):
    (worker,) = shared.workers
    worker.command("pause").check_returncode()
    with Client(data_dir=shared.server.data) as client, ThreadPoolExecutor() as threads:
        job = client.submit("llm", says(json.dumps({"tokens": 2})))
        waiting = threads.submit(client.wait, job.job_id, timeout=120)
        shared.server.kill()
        wait_until(lambda: "Still waiting" in caplog.text, 60)
        shared.server.restart()
        worker.command("resume").check_returncode()
        assert waiting.result().result["response"] == "0 1 "
