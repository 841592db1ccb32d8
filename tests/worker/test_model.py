"""Engines' processes that fail to load, crash or stop stepping."""

import psutil
import pytest

from gpupool.errors import ModelError
from tests.host.liveness import is_alive
from tests.server.rig import MODEL, server, task, until
from tests.worker.lender import lender


@pytest.mark.parametrize("fault", ["crash", "raise", "freeze", "breakdown"])
async def test_a_broken_engine_fails_its_tasks_and_is_not_ready_until_restarted(tmp_path, fault):
    async with lender(tmp_path, timing={"stuck": 2, "stuck_per_token": 0} if fault == "freeze" else {}) as it:
        await it.load()
        (tmp_path / "hold").touch()
        neighbour, culprit = it.submit(task(tokens=10**9)), it.submit(task(tokens=9, fault=fault, at=5))
        assert (await culprit.ended(), culprit.tokens) == ("engine_crashed", [0, 1, 2, 3, 4])
        assert (neighbour.end, it.states[MODEL]) == ("engine_crashed", "loading")
        (tmp_path / "hold").unlink()
        await it.desk.wait_for(MODEL)
        assert await it.submit(task(tokens=2)).ended() == "done"
        assert it.alive == [int(it.journal("loading")[1])]


async def test_a_reload_that_fails_is_reported_and_tried_again(tmp_path):
    async with lender(tmp_path) as it:
        model = await it.load()
        (tmp_path / "missing").touch()
        await it.submit(task(tokens=9, fault="crash")).ended()
        with pytest.raises(ModelError, match="No such model"):
            await model.loaded()
        (tmp_path / "missing").unlink()
        await until(lambda: it.states[MODEL] == "ready")
        assert await it.submit(task(tokens=2)).ended() == "done"


async def test_a_task_that_trips_the_engine_spares_its_neighbours(tmp_path):
    async with lender(tmp_path) as it:
        await it.load()
        neighbour = await it.begin()
        assert await it.submit(task(), prompts=()).ended() == "engine_error"
        assert neighbour.end is None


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
