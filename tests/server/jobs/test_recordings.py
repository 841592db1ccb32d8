"""Large media on its way to a worker, and the uploaded files that jobs name."""

import asyncio
import hashlib
import random
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from gpupool import AsyncClient, RefusedError
from gpupool.client import media
from tests.server import rig as rigs
from tests.server.jobs.calls import control, new_key
from tests.server.rig import server, task, until
from tests.transport.relay import relay_to


@pytest.fixture(autouse=True)
def hashing(monkeypatch):
    monkeypatch.setattr(
        rigs, "SCRIPTED", (sys.executable, str(Path(__file__).with_name("hashing_engine.py")))
    )


async def add_listener(rig, url=None):
    await rig.add_worker(url=url)
    await rig.workers["one"].add(rig.keys(model_id="Org/Ear"), "whisper").loaded()
    await until(lambda: [offer.ready for offer in rig.offers("one")] == [True, True])


def recording(path, size):
    """Gives its digest. Its lines are more than a batch's file may have."""
    path.write_bytes(sound := random.Random(0).randbytes(size) + b"a\n" * 60_000)
    return hashlib.sha256(sound).hexdigest()


async def test_a_large_recording_crosses_a_slow_link_once_while_tokens_flow(tmp_path, monkeypatch):
    monkeypatch.setattr(media, "_INLINE_BYTES", 2**20)
    digest = recording(path := tmp_path / "talk", size := 12 * 2**20)
    async with server(tmp_path) as rig, relay_to(rig.port, rate=2**23) as relay:
        await add_listener(rig, relay.url)
        await until(lambda: rig.offers("one")[0].worker.status.reaches.server)  # it has measured its link
        async with AsyncClient(rig.url, rig.key) as client, rig.run(task(tokens=10**6, delay=0.01)) as stream:
            hearing, carried = asyncio.create_task(client.transcribe(path)), [relay.carried]
            async for _ in stream:
                carried.append(relay.carried)
                if hearing.done():
                    break
            assert ((await hearing).text, await client.files()) == (digest, [])
        assert size < relay.carried - carried[0] < size + 2**20
        assert max(after - before for before, after in pairwise(carried)) < size / 2


async def test_whisper_1_is_the_only_speech_model_and_among_several_an_alias(tmp_path):
    async with server(tmp_path) as rig:
        await add_listener(rig)
        body = {"type": "whisper", "params": {"model": "whisper-1", "audio_base64": "c291bmQ="}}
        for added, status in (
            ({}, 200),
            ({"model_id": "B"}, 404),
            ({"model_id": "C", "alias": "whisper-1"}, 200),
        ):
            if added:
                await rig.workers["one"].add(rig.keys(**added), "whisper").loaded()
                await until(lambda added=added: rig.dispatcher.pool.serving(added["model_id"].casefold()))
            reply = await rig.http.post("/api/v1/jobs/sync", json=body)
            assert (reply.status_code, '"completed"' in reply.text) == (status, status == 200), reply.text


async def test_a_jobs_file_is_its_keys_own_and_stays_while_the_job_is_open(tmp_path):
    digest = recording(path := tmp_path / "talk", 10**6)
    async with server(tmp_path) as rig, AsyncClient(rig.url, rig.key) as client:
        await add_listener(rig)
        assert (await client.transcribe(path)).text == digest
        await control(rig, "pause")
        file = await client.upload_file(path, purpose="user_data")
        job = await client.submit("whisper", {"file_id": file.id})
        with pytest.raises(RefusedError, match=f"{job.job_id} still reads this file"):
            await client.delete_file(file.id)
        _, other = await new_key(rig)
        theft = await rig.http.post(
            "/api/v1/jobs", json={"type": "whisper", "params": {"file_id": file.id}}, headers=other
        )
        assert theft.status_code == 404
        await control(rig, "resume")
        assert (await client.wait(job.job_id)).result["text"] == digest
        await client.delete_file(file.id)
        stored = await rig.server.jobs.db.read(
            lambda c: c.exec_driver_sql("SELECT timeout_seconds FROM jobs").all()
        )
        assert stored == [(300 + 1_120_000 / 500,)] * 2
        assert not await rig.server.jobs.db.read(
            lambda c: c.exec_driver_sql("SELECT id FROM job_inputs").all()
        )
