"""An accepted job is never lost, and has exactly one result, whichever real process dies or freezes."""

import json
import random
import sys
import time
from collections import Counter

import openai
import psutil
import pytest

from tests.end_to_end.pool import MODEL, pool
from tests.host.liveness import wait_until
from tests.server.jobs.calls import JOBS, STALL, counted, request

QUICK = {"silence": 2.0, "beat": 0.1}


def submit(it, script, key=""):
    reply = it.server.admin.post(JOBS, json=request(script), headers={"Idempotency-Key": key})
    return reply.raise_for_status().json()["job_id"]


def show(it, job_id, **query):
    return it.server.admin.get(f"{JOBS}/{job_id}", params=query).raise_for_status().json()


def listed(it, status):
    found, query = [], {"status": status, "limit": 100}
    while (page := it.server.admin.get(JOBS, params=query).raise_for_status().json())["has_more"]:
        found += page["data"]
        query["after"] = found[-1]["job_id"]
    return {job["job_id"]: job for job in found + page["data"]}


def runs(worker):
    """How often its engine was given each job."""
    return Counter(task_id.rpartition("-")[0] for task_id in worker.journal("submitted"))


def test_200_jobs_have_one_right_result_each_though_the_server_and_workers_are_killed(tmp_path):
    rng = random.Random(3)
    with pool(tmp_path, **QUICK) as it:
        workers = [it.add_worker(name, env={"SCRIPTED_MAX_BATCH": "4"}) for name in ("one", "two")]
        victims = [it.server, *rng.sample([it.server, it.server, *workers], 4)]
        scripts, ids, recorded, hit = [], [], {}, []

        def send(count):
            for _ in range(count):
                scripts.append({"tokens": rng.randrange(20, 40), "prompt": 100 + len(ids), "delay": 0.01})
                ids.append(submit(it, scripts[-1], key=str(len(ids))))

        for victim in victims:
            early = rng.randrange(5, 20)
            send(early)
            wait_until(lambda: len(listed(it, "completed")) >= len(ids) - 3, 120)
            recorded = listed(it, "completed") | recorded
            send(40 - early)  # more than the workers have room for
            time.sleep(rng.uniform(0, 0.2))
            victim.restart()
            wait_until(lambda: len(listed(it, "completed")) == len(ids), 120)
            given = sum(map(runs, workers), Counter())
            hit.append(sum(given[job_id] > 1 for job_id in ids[-40:]))

        assert all(hit), f"each kill must fall on running jobs, but they hit {hit}"
        final = listed(it, "completed")
        assert sorted(final) == sorted(ids)
        assert final.items() >= recorded.items(), "a result changed after it was recorded"
        for n, (job_id, script) in enumerate(zip(ids, scripts, strict=True)):
            result = final[job_id]["result"]
            assert (result["response"], result["usage"]["prompt_tokens"]) == (
                counted(script["tokens"]),
                100 + n,
            )
            assert submit(it, script, key=str(n)) == job_id


def test_a_worker_frozen_past_the_lease_changes_nothing_when_it_wakes(tmp_path):
    with pool(tmp_path, **QUICK) as it:
        one = it.add_worker("one")
        two = it.add_worker("two", env={"GPU_REGION": "oceania"})
        two.freeze()
        wait_until(lambda: two.view["status"] == "offline", 60)
        job_id = submit(it, {"tokens": 200, "delay": 0.01})
        wait_until(lambda: show(it, job_id)["worker_id"] == one.id, 60)
        one.freeze()
        two.thaw()
        done = show(it, job_id, wait=100)
        assert (done["worker_id"], done["result"]["response"]) == (two.id, counted(200))

        one.thaw()
        two.kill()
        assert show(it, submit(it, {"tokens": 2}), wait=100)["worker_id"] == one.id
        assert show(it, job_id) == done


@pytest.mark.parametrize("script", [STALL, {"tokens": 10**6, "delay": 0.01}], ids=["stalled", "advancing"])
def test_a_job_under_which_three_workers_vanish_is_failed(tmp_path, script):
    with pool(tmp_path, **QUICK) as it:
        workers = [it.add_worker(str(n), wait=False) for n in range(4)]
        alive = {worker.wait_ready().id: worker for worker in workers}
        job_id = submit(it, script)
        for _ in range(3):
            wait_until(lambda: show(it, job_id)["worker_id"] in alive, 60)
            alive.pop(show(it, job_id)["worker_id"]).kill()
        assert show(it, job_id, wait=100)["error"]["code"] == "workers_vanished"
        assert show(it, submit(it, {"tokens": 2}), wait=100)["status"] == "completed"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")
def test_a_full_disk_refuses_new_work_and_loses_none(tmp_path):
    with pool(tmp_path, **QUICK) as it:
        it.add_worker("one")
        sdk, process = it.server.sdk, psutil.Process(it.server.process.pid)
        body = {"model": MODEL, "prompt": json.dumps({"tokens": 100, "delay": 0.01, "pad": 1000})}
        file = sdk.files.create(file=("in", json.dumps({"custom_id": "a", "body": body})), purpose="batch")
        batch = sdk.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
        job_id = submit(it, {"tokens": 200, "delay": 0.01})
        wait_until(lambda: show(it, job_id)["worker_id"], 60)

        roomy = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (10_000, roomy[1]))  # the database is already past that
        assert it.server.admin.post(JOBS, json=request()).status_code in (503, 507)
        with pytest.raises(openai.APIStatusError, match="disk is full"):
            sdk.files.create(file=("big", b"x" * 20_000), purpose="batch")
        wait_until(lambda: not it.workers[0].view["engines"][0]["running_tasks"], 60)
        assert show(it, job_id)["status"] == "running"

        process.rlimit(psutil.RLIMIT_FSIZE, roomy)
        done = show(it, job_id, wait=100)
        assert (done["result"]["response"], done["attempts"]) == (counted(200), 1)
        wait_until(lambda: sdk.batches.retrieve(batch.id).status == "completed", 60)
        assert sdk.batches.retrieve(batch.id).request_counts.completed == 1
        assert list(listed(it, "completed")) == [job_id]
        assert not listed(it, "queued")
        assert not list(it.server.data.glob("files/*.part"))
