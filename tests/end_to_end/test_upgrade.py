"""A server and a worker start on the data folders that the first release left, and nothing is lost.

`first_release` holds what that release's own programs wrote: a key, a worker, and one finished and one queued
job and batch. The database is there as SQLite's dump of it. Its secrets open nothing else.
"""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from tests.end_to_end.pool import pool
from tests.host.liveness import wait_until
from tests.server.jobs.calls import JOBS, counted, request

STORED = Path(__file__).parent / "first_release"
MADE = json.loads((STORED / "made.json").read_text())


def test_keys_workers_jobs_and_batches_go_on(tmp_path):
    shutil.copytree(STORED / "server", data := tmp_path / "server" / "data")
    shutil.copytree(STORED / "worker", tmp_path / "worker-0" / "data")
    with closing(sqlite3.connect(data / "gpupool.db")) as database:
        database.executescript((STORED / "gpupool.sql").read_text(encoding="utf-8"))

    with pool(tmp_path) as it:
        admin, sdk = it.server.admin, it.server.sdk.with_options(api_key=MADE["key"])
        as_user = {"Authorization": f"Bearer {MADE['key']}"}
        assert it.server.key == MADE["admin_key"]
        assert "old 钥匙" in admin.get("/api/v1/keys").text
        again = admin.post(JOBS, json=request({"tokens": 4}), headers=as_user | {"Idempotency-Key": "once"})
        assert again.json()["job_id"] == MADE["jobs"][1]

        assert it.add_worker("attic", flags=["--server", it.server.root]).id == MADE["worker"]
        for job_id, tokens in zip(MADE["jobs"], (3, 4), strict=True):
            job = admin.get(f"{JOBS}/{job_id}", params={"wait": 60}, headers=as_user).json()
            assert (job["result"]["response"], job["worker_id"]) == (counted(tokens), MADE["worker"])
        wait_until(lambda: time.sleep(0.1) or {each.status for each in sdk.batches.list()} == {"completed"})
        for batch in map(sdk.batches.retrieve, MADE["batches"]):
            assert len(sdk.files.content(batch.input_file_id).text.splitlines()) == 2
            lines = map(json.loads, sdk.files.content(batch.output_file_id).text.splitlines())
            answers = {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in lines}
            assert answers == dict.fromkeys("ab", counted(2))
        assert admin.get("/api/v1/models").json() == []
