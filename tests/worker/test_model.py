"""Engines' processes that fail to load, crash or stop stepping."""

import psutil
import pytest

from gpupool.errors import ModelError
from tests.host.liveness import is_alive
from tests.server.rig import pool, server, stalled, task, until


@pytest.mark.parametrize("fault", ["crash", "raise", "freeze"])
async def test_a_broken_engine_fails_its_tasks_and_is_restarted(tmp_path, fault):
    timing = {"stuck": 2, "stuck_per_token": 0} if fault == "freeze" else {}
    async with pool(tmp_path, **timing) as rig:
        neighbour = await rig.begin(stalled())
        tokens, failure = await rig.outcome(task(tokens=9, fault=fault, at=5))
        assert (tokens, failure.code) == ([0, 1, 2, 3, 4], "engine_error")
        assert (await neighbour)[1].code == "engine_error"
        assert await rig.outcome(task(tokens=2)) == ([0, 1], None)
        first, _ = rig.journal("loading")
        assert not psutil.pid_exists(int(first))


async def test_a_reload_that_fails_is_reported_and_tried_again(tmp_path):
    async with pool(tmp_path) as rig:
        (tmp_path / "missing").touch()
        await rig.outcome(task(tokens=9, fault="crash"))
        assert "No such model" in (await rig.outcome(task(tokens=2)))[1].message
        (tmp_path / "missing").unlink()
        await until(lambda: rig.dispatcher.ready)
        assert await rig.outcome(task(tokens=2)) == ([0, 1], None)


async def test_a_task_that_trips_the_engine_spares_its_neighbours(tmp_path):
    async with pool(tmp_path) as rig:
        neighbour = await rig.begin(stalled())
        reply = await rig.http.post("/v1/completions", json={"model": "org/model", "prompt": "not a script"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "engine_error")
        assert not neighbour.done()
        neighbour.cancel()


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ("missing", r"^No such model\. Check its name\.$"),
        ("crash", r"died while loading Org/Model \(exit code 3\)"),
        ("raise", r"Cannot load Org/Model \(ValueError: two lines\)"),
    ],
)
async def test_a_failed_load_is_one_line(tmp_path, capfd, load, message):
    (tmp_path / load).touch()
    async with server(tmp_path) as rig:
        model = await rig.add_worker(wait=False, load=load)
        with pytest.raises(ModelError, match=message):
            await model.loaded()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.skipif(psutil.WINDOWS, reason="it has no process groups")
async def test_leaving_ends_a_load_and_what_it_started(tmp_path):
    (tmp_path / "hold").touch()
    async with server(tmp_path) as rig:
        await rig.add_worker(wait=False, helper=True)
        await until(lambda: rig.journal("loading"))
        processes = [psutil.Process(int(pid)) for pid in rig.journal("loading") + rig.journal("helper")]
    await until(lambda: not any(map(is_alive, processes)))
