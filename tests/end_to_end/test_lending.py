"""The owner's commands and signals, on real workers."""

import json
import signal
from datetime import UTC, datetime

import psutil
import pytest

from tests.end_to_end.forking import forking
from tests.end_to_end.launch import launch
from tests.end_to_end.pool import MODEL, gpupool, patched, pool
from tests.host.liveness import is_alive, wait_until


def stream_in_mid_answer(it, worker):
    script = {"tokens": 20, "fault": "freeze", "at": 10, "only": worker.name}
    stream = iter(it.server.sdk.completions.create(model=MODEL, prompt=json.dumps(script), stream=True))
    text = ""
    while not text.endswith("9 "):
        text += next(stream).choices[0].text
    return stream


def test_pause_status_and_resume_with_the_server_frozen(tmp_path):
    with pool(tmp_path) as it:
        worker = it.add_worker()
        stream = stream_in_mid_answer(it, worker)
        shown = worker.command("status", "--local").stdout
        assert f"Model:   {MODEL}: loaded on cpu, running 1 live\n" in shown
        engines = worker.children()
        it.server.freeze()
        assert "the memory is free" in worker.command("pause").stdout
        assert not any(map(is_alive, engines))
        status = json.loads(worker.command("status", "--local", "--json").stdout)
        assert (status["paused"], status["lending"]["state"], status["disk_bytes"]) == (True, "paused", 0)
        assert min(status["sent_bytes"], status["received_bytes"]) > 0
        it.server.thaw()
        stream.close()
        worker.restart()
        assert "Waiting: this machine is not lending now, since its owner paused it" in worker.stdout
        assert (worker.view["status"], worker.children()) == ("paused", [])
        assert worker.command("resume").stdout == "Lending again.\n"
        assert it.server.sdk.completions.create(model=MODEL, prompt='{"tokens": 2}').choices[0].text == "0 1 "


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_hands_a_stream_over_from_an_engine_that_hangs(tmp_path, number):
    with pool(tmp_path) as it:
        one = it.add_worker("one")
        stream = stream_in_mid_answer(it, one)
        it.add_worker("two")
        assert one.stop(number) == 0
        assert "".join(chunk.choices[0].text for chunk in stream).split() == list(map(str, range(10, 20)))


def test_a_signal_frees_the_card_with_the_server_frozen(tmp_path):
    with pool(tmp_path, silence=600) as it:
        worker = it.add_worker()
        stream = stream_in_mid_answer(it, worker)
        it.server.freeze()
        assert worker.stop(signal.SIGTERM) == 0
        stream.close()


@pytest.mark.parametrize("flags", [(), ("--model", MODEL)])
def test_up_outside_its_hours_says_why_it_waits(tmp_path, flags):
    hour = datetime.now(UTC).hour
    env = {"GPU_TIMEZONE": "UTC", "GPU_WORKING_HOURS_START": str((hour + 3) % 24)}
    env["GPU_WORKING_HOURS_END"] = str((hour + 4) % 24)
    with launch(tmp_path, *flags, env=env, program=patched("lender", {}, scripted=True)) as up:
        up.wait_ready()
        assert "Waiting: this machine is not lending now, since it is outside its working hours" in up.stdout
        assert "not lending yet: it is outside" in gpupool(tmp_path, "resume").stdout
        assert (up.children(), up.stop(signal.SIGINT)) == ([], 0)


def test_two_real_models_take_turns_under_a_cap(tmp_path, smol):
    entries = [{"model_id": str(smol), "alias": alias, "context": 512} for alias in "ab"]
    tmp_path.joinpath("config.yaml").write_text(
        json.dumps({"gpu": {"max_memory_gb": 0.4}, "engines": {"llm": entries}})
    )
    with forking() as command, launch(tmp_path, program=patched("lender", {}, command)) as up:
        up.wait_ready()
        assert "Model:   b (not loaded yet)" in up.stdout
        ask = {"prompt": "Once upon a", "max_tokens": 4, "temperature": 0}
        first = up.sdk.completions.create(model="a", **ask).choices[0].text
        (engine,) = wait_until(up.children)
        assert up.sdk.completions.create(model="b", **ask).choices[0].text == first
        assert not psutil.pid_exists(engine.pid)
        assert gpupool(tmp_path, "pause").returncode == 0
        assert up.children() == []
