"""Tasks share steps, and no task's fault or cancel touches another."""

import threading

import pytest

from gpupool.engines.native import loop
from gpupool.protocol.events import Accepted
from gpupool.runtime.request import Progress
from tests.engines.scripted import PATIENCE, Sink, make_task, run

FAULTY = (13,)


def submit_together(engine, runner, tasks, sink):
    """Returns with the runner held, and every task in the runner or about to be."""
    runner.hold()
    for task in tasks:
        engine.submit(task, sink)
    while len(runner.requests) < len(tasks):
        collects = runner.calls.count("collect")
        runner.gate.release()
        runner.wait_until(lambda: runner.calls.count("collect") > collects)  # noqa: B023


@pytest.fixture
def engine(start, runner):
    runner.info = type(runner)(context=10**9).info  # so that a task with no cap runs until it is ended
    return start()


def test_one_steps_events_reach_a_shared_sink_in_one_call(engine, runner):
    tasks, sink = [make_task() for _ in range(3)], Sink()
    submit_together(engine, runner, tasks, sink)
    runner.gate.release()
    sink.wait_until(lambda: all(len(sink.events(task)) > 1 for task in tasks))
    assert [event.task for event in sink.calls[-1]].count(tasks[0].id) == 1
    assert {event.task for event in sink.calls[-1]} == {task.id for task in tasks}


def test_a_steps_tokens_are_delivered_while_the_next_step_runs(engine, runner):
    task, sink = make_task(max_tokens=2), Sink()
    engine.submit(task, lambda events: (runner.calls.append("deliver"), sink(events)))
    sink.answer(task)
    assert runner.calls[:7] == ["add", "launch", "deliver", "collect", "launch", "deliver", "collect"]


def test_an_idle_engine_does_not_step(engine, runner):
    for _ in range(20):
        run(engine, max_tokens=1)
    assert runner.calls.count("launch") == 2 * 20


def test_a_slow_prompt_holds_up_neither_submit_nor_other_tasks(engine, runner, monkeypatch):
    slow, sink, go_on = make_task(), Sink(), threading.Event()
    admit = loop.admit
    monkeypatch.setattr(
        loop, "admit", lambda task, model: (task is not slow or go_on.wait(PATIENCE)) and admit(task, model)
    )
    engine.submit(slow, sink)
    assert run(engine, max_tokens=2).text == "xx"

    engine.cancel(slow.id)
    go_on.set()
    engine.unload_model()
    assert (sink.calls, len(runner.requests)) == ([], 1)


def test_a_cancelled_task_leaves_the_runner_with_no_further_event(engine, runner):
    task, sink = make_task(n=2), Sink()
    runner.hold()
    engine.submit(task, sink)
    sink.wait_until(lambda: sink.calls)
    engine.cancel(task.id)
    engine.cancel("unknown")
    runner.free()
    runner.wait_until(lambda: not runner.live)
    assert run(engine, max_tokens=1).text == "x"
    assert [type(event.body) for event in sink.events(task)] == [Accepted]


def test_a_new_attempt_replaces_the_old_one(engine, runner):
    sink = Sink()
    engine.submit(make_task(id="same"), sink)
    sink.wait_until(lambda: sink.calls)
    assert run(engine, id="same", attempt=1, max_tokens=2).text == "xx"
    assert runner.live == {}


@pytest.mark.parametrize(
    "fields", [{"error": "scores are not finite"}, {"tokens": (-1,)}], ids=["runtime", "text"]
)
def test_a_fault_in_one_choice_fails_its_task_alone(engine, runner, fields):
    runner.fault = lambda request: request.prompt == FAULTY and Progress(request.id, **fields)
    neighbour, sink = make_task(), Sink()
    engine.submit(neighbour, sink)
    sink.wait_until(lambda: sink.calls)
    assert run(engine, (5,), FAULTY).last.code == "engine_error"
    assert run(engine, max_tokens=1).text == "x"
    engine.unload_model()
    assert sink.answer(neighbour).last.code == "unavailable"
    assert [request.prompt for request, _ in runner.live.values()] == [runner.requests[0].prompt]


def test_a_sink_that_raises_loses_only_its_own_tasks(engine, runner):
    engine.submit(make_task(), lambda events: 1 / 0)
    runner.wait_until(lambda: runner.requests and not runner.live)
    assert run(engine, max_tokens=1).text == "x"


def test_when_the_loop_dies_every_task_fails_and_the_host_hears(engine, runner):
    tasks, sink = [make_task(), make_task()], Sink()
    submit_together(engine, runner, tasks, sink)
    runner.fault = lambda request: 1 / 0
    runner.free()
    with pytest.raises(ZeroDivisionError):
        engine.wait()
    for failure in (*(sink.answer(task).last for task in tasks), run(engine).last):
        assert failure.code == "engine_crashed"
        assert "ZeroDivisionError" in failure.message
    assert (engine.loaded, runner.closed) == (False, True)


def test_unloading_ends_tasks_and_threads(start, runner):
    threads = set(threading.enumerate())
    runner.info = type(runner)(context=10**9).info
    engine, task, sink = start(), make_task(), Sink()
    engine.submit(task, sink)
    host = threading.Thread(target=engine.wait)
    host.start()
    sink.wait_until(lambda: sink.calls)
    assert host.is_alive()
    engine.unload_model()
    host.join()
    assert (sink.answer(task).last.code, run(engine).last.code) == ("unavailable", "unavailable")
    assert (engine.loaded, runner.closed) == (False, True)
    assert set(threading.enumerate()) <= threads
