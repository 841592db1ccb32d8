"""The console's own routes: the charts, every model, and every key's work."""

import asyncio
import json
import math

import pytest

from gpupool.server.bus import Served
from gpupool.server.console.history import KEPT_SECONDS, POINTS, History, quantile
from gpupool.server.console.routes import PREFIX
from gpupool.server.console.work import PAGE
from tests.server.rig import MODEL, pool, replicas, task

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": '{"tokens": 9, "fault": "stall"}'}]}


def test_a_chart_sums_the_replicas_and_rates_its_last_point_by_the_time_so_far():
    history, waits = History(), ((1.0, 0), (2.0, 2), (math.inf, 2))
    for sample in (Served(5990, 30, 1, 0, waits), Served(5990, 20, 1, 1, waits), Served(6002, 8, 0, 0, ())):
        history.add(sample, 6004)
    chart = history.chart(600, 6005)
    assert (chart.step_seconds, len(chart.points)) == (10, POINTS)
    shown = [(each.at, each.tokens_per_second, each.median_seconds) for each in chart.points[-3:]]
    assert shown == [(5980, 0, None), (5990, 5, 1.5), (6000, 2, None)]
    assert (chart.whole.tokens, chart.whole.requests, chart.whole.recoveries) == (58, 2, 1)

    history.add(Served(6000 + KEPT_SECONDS, 1, 0, 0, ()), 6000 + KEPT_SECONDS)
    assert history.chart(600, 6005).whole.tokens == 8


@pytest.mark.parametrize(("share", "seconds"), [(0.25, 0.5), (0.5, 1), (0.75, 4), (0.95, 4)])
def test_a_quantile_is_read_within_its_bucket_and_stops_at_the_last_bound(share, seconds):
    assert quantile([(1, 2), (2, 2), (4, 3), (math.inf, 4)], share) == seconds


async def test_each_replica_charts_the_traffic_of_all(tmp_path, postgres, nats):
    async with replicas(tmp_path, postgres, nats) as (a, b):
        await a.add_worker()
        await a.outcome(task(tokens=5))
        await b.outcome(task(tokens=7))
        async with asyncio.timeout(60):
            for rig in (a, b):
                while (whole := (await rig.http.get(f"{PREFIX}/traffic")).json()["whole"])["requests"] < 2:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                assert whole["tokens"] == 12
                assert 0 < whole["median_seconds"] <= whole["p95_seconds"]


async def test_the_admin_alone_sees_and_cancels_every_keys_work(tmp_path):
    async with pool(tmp_path) as rig:
        (model,) = (await rig.http.get(f"{PREFIX}/models")).json()
        assert (model["model"], model["state"], model["parts"][0]["worker"]) == (MODEL, "ready", "one")
        key = (await rig.http.post("/api/v1/keys", json={})).json()
        theirs = {"Authorization": f"Bearer {key['key']}"}

        async def post(path, **options):
            return (await rig.http.post(path, headers=theirs, **options)).raise_for_status().json()

        job = {"type": "llm", "params": CHAT}
        ids = [(await post("/api/v1/jobs", json=job))["job_id"] for _ in range(PAGE + 1)]
        line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT})
        file = await post("/v1/files", files={"file": ("a", line)}, data={"purpose": "batch"})
        batch = await post(
            "/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}
        )

        paths = (await rig.http.get("/openapi.json")).json()["paths"]
        ours = [(method, path) for path, methods in paths.items() if PREFIX in path for method in methods]
        for method, path in [*ours, ("get", "/api/v1/invites")]:
            named = path.format(job_id=ids[0], batch_id=batch["id"])
            assert (await rig.http.request(method, named, headers=theirs)).status_code == 403

        first = (await rig.http.get(f"{PREFIX}/jobs")).json()
        rest = (await rig.http.get(f"{PREFIX}/jobs", params={"before": first["next"]})).json()
        assert ([each["id"] for each in first["data"] + rest["data"]], rest["next"]) == (ids[::-1], None)
        await rig.http.post(f"{PREFIX}/jobs/{ids[3]}/cancel")
        (row,) = (await rig.http.get(f"{PREFIX}/jobs", params={"status": "cancelled"})).json()["data"]
        assert (row["id"], row["key_id"]) == (ids[3], key["id"])

        for action, cancelled in (("cancel", 1), ("retry", 0)):
            (await rig.http.post(f"{PREFIX}/batches/{batch['id']}/{action}")).raise_for_status()
            (row,) = (await rig.http.get(f"{PREFIX}/batches")).json()["data"]
            assert row["batch"]["gpupool"]["cancelled"] == cancelled

        await rig.http.delete(f"/api/v1/keys/{key['id']}")
        assert (await rig.http.get(f"{PREFIX}/jobs/{ids[3]}")).json()["status"] == "cancelled"
        assert [(await rig.http.get(f"{PREFIX}/jobs/{each}")).status_code for each in ("x", "%00")] == [
            404,
            404,
        ]
