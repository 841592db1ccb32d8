"""Two replicas in the test's event loop, on a real PostgreSQL and a real NATS, act as one server."""

import asyncio
import json
from collections import Counter
from functools import partial

import pytest

from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import LINK_PATH
from gpupool.protocol.rings import Hop
from gpupool.server.bus import Catalogue, Revoked
from gpupool.server.keys import Meter
from gpupool.transport.dial import Refused, Remote, dial
from gpupool.worker.uplink import Uplink
from tests.server.batches.test_api import answers, finished, lines_of, sdk_of, start, upload
from tests.server.enrolment.test_invites import TOKEN, invite, spend
from tests.server.jobs.calls import JOBS, STALL, begun, counted, ended, eventually, new_key, started, submit
from tests.server.models.test_routes import HALF, add, chat, folder, lend, scripted, view  # noqa: F401
from tests.server.rig import MODEL, replica, replicas, stalled, until


async def serving(rig, *others, name="one"):
    await rig.add_worker(name)
    await until(lambda: all(other.offers(name) and other.offers(name)[0].ready for other in others))


def ask(rig, headers, stream=False, **script):
    body = {"model": MODEL, "prompt": json.dumps(script or {"tokens": 3}), "stream": stream}
    return rig.http.send(
        rig.http.build_request("POST", "/v1/completions", json=body, headers=headers), stream=stream
    )


async def statuses(*replies):
    return Counter(reply.status_code for reply in await asyncio.gather(*replies))


async def test_a_keys_limits_hold_over_both(tmp_path, postgres, nats):
    async with replicas(tmp_path, postgres, nats) as (a, b):
        await serving(a, b)
        _, rated = await new_key(a, requests_per_minute=5)
        assert await statuses(*(ask(rig, rated) for rig in (a, b) * 6)) == {200: 5, 429: 7}
        assert 0 < int((await ask(b, rated)).headers["Retry-After"]) <= 60

        _, narrow = await new_key(a, max_concurrent=2)
        replies = await asyncio.gather(*(ask(rig, narrow, stream=True, **STALL) for rig in (a, b) * 2))
        assert Counter(reply.status_code for reply in replies) == {200: 2, 429: 2}
        for reply in replies:
            await reply.aclose()
        for rig in (a, b):
            await eventually(lambda: statuses(ask(rig, narrow), ask(rig, narrow)), {200: 2}.__eq__)  # noqa: B023

        _, poor = await new_key(a, token_budget=10)
        assert (await ask(b, poor, tokens=10)).status_code == 200
        await eventually(lambda: a.http.get("/api/v1/keys"), lambda keys: keys.json()[-1]["tokens_used"])
        assert (await ask(a, poor)).json()["error"]["code"] == "budget_exceeded"


@pytest.mark.parametrize("told", [True, False], ids=["by the bus", "by the database"])
async def test_an_invite_and_revocations_hold_on_the_other(tmp_path, postgres, nats, told, monkeypatch):
    seconds = 3600 if told else 0.05  # between readings of the database
    monkeypatch.setattr("gpupool.server.enrolment.roll._READ_SECONDS", seconds)
    monkeypatch.setattr("gpupool.server.serve.Meter", partial(Meter, interval=seconds))
    async with replicas(tmp_path, postgres, nats) as (a, b):
        a.bus.drops = lambda message: isinstance(message, Revoked) and not told
        for _ in range(3):  # each works at once, however soon after the last
            key_id, headers = await new_key(a)
            assert (await b.http.get("/v1/models", headers=headers)).status_code == 200
        await a.http.delete(f"/api/v1/keys/{key_id}")
        await eventually(lambda: b.http.get("/v1/models", headers=headers), lambda it: it.status_code == 401)

        made = await invite(a)
        tries = [spend(rig, made, letter * 40) for rig, letter in zip((a, b) * 2, "wxyz", strict=True)]
        results = await asyncio.gather(*tries, return_exceptions=True)
        [winner] = [letter for letter, each in zip("wxyz", results, strict=True) if "used" not in str(each)]
        uplink = Uplink(Remote(b.url), winner * 40, first_retry=0.02)
        linked = asyncio.create_task(uplink.stay_linked(lambda link: link.run(lambda _: None), b.timing))
        await uplink.linked.wait()
        await a.http.delete(f"/api/v1/workers/{made['worker_id']}")
        with pytest.raises(Refused, match="revoked"):
            await linked


async def test_files_batches_and_jobs_are_run_once_and_found_on_both(tmp_path, postgres, nats):
    async with replicas(tmp_path, postgres, nats) as (a, b):
        await serving(a, b)
        file = await upload(a, data := b"0123456789" * 250_000, name := "../数据; a=b.txt")
        content = (await sdk_of(b).files.content(file.id)).response
        assert (content.content == data, (await sdk_of(b).files.retrieve(file.id)).filename) == (True, name)
        await sdk_of(b).files.delete(file.id)
        assert (await a.http.get(f"/v1/files/{file.id}/content")).status_code == 404

        batch = await finished(b, await start(a, [{"tokens": 1 + n % 7} for n in range(60)]))
        for rig in (a, b):
            assert answers(await lines_of(rig, batch.output_file_id)) == [
                counted(1 + n % 7) for n in range(60)
            ]

        once = {"Idempotency-Key": "k"}
        jobs = await asyncio.gather(*(submit(rig, headers=once) for rig in (a, b) * 2))
        assert len({job["job_id"] for job in jobs}) == 1
        jobs = await asyncio.gather(*(submit(rig) for rig in (a, b) * 10))
        for job, rig in zip(jobs, (b, a) * 10, strict=True):
            assert (await ended(rig, job))["result"]["response"] == counted(3)
        assert len(started(a)) == len(set(started(a))) == 60 + 1 + 20

        await begun(b, job := await submit(a, STALL))
        idle = b if a.offers("one")[0].tasks else a
        assert (await idle.http.delete(f"{JOBS}/{job['job_id']}")).json()["status"] == "cancelled"
        await until(lambda: a.journal("cancelled"))


async def test_each_counts_the_others_tasks_and_chooses_the_idle_worker(tmp_path, postgres, nats):
    async with replicas(tmp_path, postgres, nats) as (a, b):
        await serving(a, b)
        await serving(b, a, name="two")
        async with a.run(stalled()) as first:
            await eventually(
                lambda: b.http.get("/api/v1/queue"), lambda it: it.json()[0]["running"]["live"] == 1
            )
            async with b.run(stalled()) as second:
                assert first.route != second.route
        await eventually(lambda: b.http.get("/api/v1/queue"), lambda it: it.json()[0]["running"]["live"] == 0)


async def test_a_ring_is_relayed_between_them_and_outlasts_its_reconciler(tmp_path, postgres, nats, folder):  # noqa: F811
    url, leading, stop = postgres.new_database(), asyncio.Event(), asyncio.Event()

    async def lead():
        async with replica(tmp_path, "leader", url, nats, beat=0.05):
            leading.set()
            await stop.wait()

    def sent(rig, kind):
        return any(isinstance(message, kind) for message in rig.bus.published)

    async with asyncio.TaskGroup() as group:
        group.create_task(lead())
        await leading.wait()
        async with replicas(tmp_path, postgres, nats, url) as (a, b):
            for rig, name in (a, "near"), (b, "far"):
                await lend(rig, name, HALF, peer={"enabled": False})
            await add(b, folder, keep_loaded=True)
            await until(lambda: "tiny" in a.dispatcher.pool.listed and view(a).state == "ready")
            assert sorted((await chat(a)).json()["gpupool"]["route"]) == ["far", "near"]
            assert [(sent(rig, Hop), sent(rig, Catalogue)) for rig in (a, b)] == [(True, False)] * 2

            epoch = view(a).rings[0].epoch
            stop.set()
            await until(lambda: view(a).state == "ready" and view(a).rings[0].epoch > epoch)
            assert await statuses(chat(a), chat(b)) == {200: 2}
            assert sent(a, Catalogue) != sent(b, Catalogue)
            assert len(a.journal("loading")) == 2


async def test_while_postgresql_is_away_each_counts_alone_and_a_member_can_link(tmp_path, postgres, nats):
    async with replicas(tmp_path, postgres, nats) as (a, b):
        await serving(a, b)
        await spend(a, await invite(a))
        key_id, rated = await new_key(b, requests_per_minute=2)
        await until(lambda: b.server.enrolment._members)
        await asyncio.to_thread(postgres.kill)
        assert await statuses(*(ask(b, rated) for _ in range(3))) == {200: 2, 429: 1}
        async with dial(Remote(b.url), LINK_PATH, TOKEN):
            pass
        await asyncio.to_thread(postgres.start)
        await eventually(lambda: b.http.get("/api/v1/keys"), lambda keys: keys.is_success)
        usage = await eventually(lambda: b.http.get("/api/v1/usage?group_by=key"), lambda it: it.json())
        assert [(row["key_id"], row["requests"]) for row in usage.json()] == [(key_id, 2)]


async def test_a_lost_replica_gives_up_its_tasks_and_its_keys_slots(tmp_path, postgres, nats):
    async def refuse(work):
        raise TaskError("unavailable", "It is cut off.")

    async with replicas(tmp_path, postgres, nats, silence=1.5, unread=3600) as (a, b):
        await serving(a, b)
        _, narrow = await new_key(a, max_concurrent=1)
        held = await ask(b, narrow, stream=True, **STALL)
        assert await statuses(ask(a, narrow)) == {429: 1}
        await until(lambda: a.offers("one")[0].elsewhere.total())
        b.bus.drops, b.server.jobs.db.write = lambda message: True, refuse
        await until(lambda: a.journal("cancelled"))
        await eventually(lambda: ask(a, narrow), lambda reply: reply.is_success)
        del b.server.jobs.db.write
        await held.aclose()
