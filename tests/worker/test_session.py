"""Clients that hang up or stop reading."""

import asyncio
import json

import pytest

from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import WINDOW, Credit, Release, Standing, Submit
from gpupool.server.bus import Order
from tests.server.rig import MODEL, pool, stalled, task, until


async def post_without_reading(rig, script, stream):
    body = json.dumps({"model": MODEL, "prompt": json.dumps(script), "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nX-API-Key: {rig.key}"
    head += f"\r\nContent-Length: {len(body)}"
    _, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())
    return writer


@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_stops_the_work_when_queued_in_prefill_or_in_decode(tmp_path, stream):
    async with pool(tmp_path) as rig:
        for count, at in enumerate((-1, 0, 5), 1):
            writer = await post_without_reading(rig, {"tokens": 9, "fault": "stall", "at": at}, stream)
            await until(lambda: len(rig.journal("submitted")) == count)  # noqa: B023
            writer.close()
            await until(lambda: rig.journal("cancelled") == rig.journal("submitted"))


async def test_a_client_that_stops_reading_times_out_alone(tmp_path):
    async with pool(tmp_path, unread=0.5) as rig:
        writer = await post_without_reading(rig, {"tokens": 10**9, "pad": 5000}, stream=True)
        await until(lambda: rig.journal("submitted"))
        while not rig.journal("cancelled"):
            assert await rig.outcome(task(tokens=50)) == (list(range(50)), None)
        assert rig.journal("cancelled") == rig.journal("submitted")[:1]
        assert len(rig.journal("loading")) == 1
    writer.close()  # only now: the server must be able to stop in spite of it


async def test_a_reader_that_wakes_too_late_gets_one_window_and_then_an_error(tmp_path):
    async with pool(tmp_path, unread=0.5) as rig, rig.run(task(tokens=10**9)) as stream:
        await until(lambda: rig.journal("cancelled"))
        outputs = aiter(stream)
        tokens = [delta.tokens[0] for delta in (await anext(outputs)).deltas]  # they have piled up
        assert tokens in (list(range(WINDOW - 1)), list(range(WINDOW)))  # `Accepted` may have freed a credit
        with pytest.raises(TaskError, match="stopped reading"):
            async for _ in outputs:
                pass


async def test_a_task_whose_cancel_overtook_it_never_starts(tmp_path):
    async with pool(tmp_path) as rig:
        late = Submit(stalled())
        for frame in (Release(late.attempt), late, Credit(late.attempt, 1)):
            rig.bus.publish(rig.offers("one")[0].worker.link, Order("test", frame))
        assert await rig.outcome(task(tokens=1)) == ([0], None)
        assert Standing(late.attempt, "ended") in rig.bus.frames(Standing)
        assert late.task.id not in rig.journal("submitted")
