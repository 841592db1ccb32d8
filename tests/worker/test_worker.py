"""Every way for lending to end, with the server down and an engine that hangs."""

import asyncio
import shutil
import subprocess
from datetime import UTC, datetime

import psutil
import pytest

from gpupool.cli.first_models import load_first_models
from gpupool.config import WorkerConfig
from tests.server.rig import MODEL, task, until
from tests.worker.lender import lender

NIGHTS = {"timezone": "Asia/Tokyo", "load_control": {"working_hours_start": 22, "working_hours_end": 7}}
MIDNIGHT = datetime(2026, 6, 1, 15, tzinfo=UTC).timestamp()  # in Tokyo


async def hung_in_mid_answer(it):
    await it.load()
    answer = await it.begin()
    psutil.Process(*it.alive).suspend()
    return answer


async def test_a_pause_returns_with_the_engine_gone_and_a_resume_reloads(tmp_path):
    async with lender(tmp_path) as it:
        answer = await hung_in_mid_answer(it)
        status = await it.ask("pause")
        assert (answer.end, it.alive, status.processes, status.lending.state) == (
            "interrupted",
            [],
            0,
            "paused",
        )
        assert "paused" in it.refusal(task(tokens=1)).message
        it.desk.load(MODEL, "live")
        assert it.states == {MODEL: "idle"}
        await it.ask("resume")
        await until(lambda: it.states == {MODEL: "ready"})
        assert await it.submit(task(tokens=1)).ended() == "done"


async def test_a_pause_stops_a_load(tmp_path):
    (tmp_path / "hold").touch()
    async with lender(tmp_path) as it:
        model = it.add()
        await until(lambda: it.alive)
        await it.ask("pause")
        assert (it.alive, await model.loaded()) == ([], None)


async def test_other_work_on_the_card_is_stopped_too_and_begun_again(tmp_path):
    runs = []

    async def work():
        runs.append(asyncio.current_task())
        return "measured" if len(runs) > 1 else await asyncio.Event().wait()

    async with lender(tmp_path) as it:
        result = asyncio.create_task(it.worker.while_lending(work))
        await until(lambda: runs)
        await it.ask("pause")
        assert [run.cancelled() for run in runs] == [True]
        await it.ask("resume")
        assert await result == "measured"


async def test_a_machine_that_sleeps_past_its_hours_takes_nothing_on_waking(tmp_path):
    now = [MIDNIGHT]
    async with lender(tmp_path, clock=lambda: now[0], **NIGHTS) as it:
        answer = await hung_in_mid_answer(it)
        assert it.worker.status().lending.ends_in == 7 * 3600
        now[0] += 8 * 3600
        assert "22:00 to 07:00, Asia/Tokyo" in it.refusal(task(tokens=1)).message  # before any timer fires
        assert answer.end == "interrupted"
        await until(lambda: not it.alive)
        now[0] += 14 * 3600
        await until(lambda: it.states == {MODEL: "ready"})
        now[0] += 9 * 3600
        await until(lambda: not it.alive)


@pytest.mark.skipif(psutil.WINDOWS, reason="it has no sh")
async def test_it_yields_while_a_named_program_runs(tmp_path):
    name = f"Game-{psutil.Process().pid}"
    shutil.copy(shutil.which("sh"), tmp_path / name)
    async with lender(tmp_path, load_control={"yield_to": [f"{name.upper()}.exe"]}) as it:
        answer = await hung_in_mid_answer(it)
        # Through a shell that exits, since the worker's own children are no rivals. It ends with its input.
        script = f"exec 3<&0; ./{name} -c 'read line' <&3 &"
        with subprocess.Popen(["sh", "-c", script], cwd=tmp_path, stdin=subprocess.PIPE):  # noqa: ASYNC220
            assert await answer.ended() == "interrupted"
            await until(lambda: not it.alive)
            assert name.upper() in it.worker.status().lending.reason
        await until(lambda: it.states == {MODEL: "ready"})


async def test_lending_ends_as_soon_as_the_program_is_told_to_stop(tmp_path):
    stop = asyncio.Event()
    async with lender(tmp_path, stop=stop) as it:
        answer = await hung_in_mid_answer(it)
        stop.set()
        assert await answer.ended() == "interrupted"
        await until(lambda: not it.alive)
        assert it.worker.status().lending.state == "draining"


async def test_each_offered_type_is_served_and_one_with_no_model_gets_its_default(tmp_path):
    engines = {"llm": {"model_id": "chat"}, "vision": {"model_id": "not offered"}}
    settings = {"engines": engines, "supported_types": ["llm", "whisper"]}
    async with lender(tmp_path, **settings) as it:
        await load_first_models(it.worker, WorkerConfig(**settings))
        status = it.worker.status()
        served = [(each.type, each.model, each.state) for each in status.models]
        assert served == [("llm", "chat", "ready"), ("whisper", "openai/whisper-large-v3", "ready")]
        assert status.capacity is None


@pytest.mark.parametrize("policy", [None, "ACTIVE"])
async def test_an_engine_gets_the_ledger_and_a_wait_policy_unless_the_owner_set_one(
    tmp_path, monkeypatch, policy
):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if policy:
        monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    async with lender(tmp_path, engines={"llm": {"model_id": str(tmp_path)}}, storage={"max_gb": 3}) as it:
        await it.worker.add_named()[0].loaded()
        (keys,) = it.loads
        assert (keys["storage_ledger"], keys["max_storage_gb"]) == (str(it.data.path), 3)
        assert keys["omp"] == (policy or "PASSIVE")


async def test_the_status_tells_of_the_machine_and_of_each_new_start(tmp_path):
    statuses = []
    for _ in range(2):
        async with lender(tmp_path, city="Oslo") as it:
            statuses.append(it.worker.status())
    first, second = statuses
    assert (first.city, first.hardware.ram_bytes) == ("Oslo", psutil.virtual_memory().total)
    assert first.boot != second.boot
