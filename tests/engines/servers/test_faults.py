"""An attached server that refuses, breaks off or is not what the settings say."""

import asyncio
from types import SimpleNamespace

import pytest

from gpupool.engines.servers.seats import Seats
from gpupool.errors import GpupoolError
from tests.engines.scripted import Sink, chat, make_task, resume, run
from tests.host.liveness import wait_until

HELLO = chat("Hello")
BACKENDS = ["vllm", "sglang", "openai"]


def asks(server):
    return sum(bool(body and body.get("stream")) for _, body in server.requests)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_broken_stream_is_an_error_and_is_not_sent_again(attach, server, backend):
    server.fault = 2, "cut"
    answer = run(attach(backend), HELLO)
    assert (answer.text, answer.finish, answer.last.code, asks(server)) == ("One two", None, "interrupted", 1)


def test_an_answer_whose_ids_are_unknown_never_starts_again(attach, server):
    engine = attach("openai")
    whole = run(engine, (1, 2, 3))
    assert not whole.accepted.resumable
    assert (resume(engine, whole, 2).last.code, asks(server)) == ("engine_error", 1)


@pytest.mark.parametrize(
    ("backend", "frame", "said"),
    [
        ("vllm", {"error": {"message": "out of memory", "code": 500}}, "out of memory"),
        ("vllm", {"choices": [{"text": "", "finish_reason": "abort"}]}, "abort"),
        ("sglang", {"error": {"message": "out of memory"}}, "out of memory"),
        ("sglang", {"meta_info": {"finish_reason": {"type": "abort", "message": "Aborted"}}}, "Aborted"),
        ("openai", {"choices": "none"}, "another form"),
    ],
)
def test_an_error_in_a_stream_is_never_a_stop(attach, server, backend, frame, said):
    server.fault = 1, frame
    answer = run(attach(backend), HELLO)
    assert (answer.text, answer.finish, answer.last.code) == ("One", None, "engine_error")
    assert said in answer.last.message


@pytest.mark.parametrize(
    ("refusal", "code"),
    [
        (({"error": {"message": "Unsupported schema"}}, 400), "invalid_request"),
        (({"message": "This model's maximum context length is 8"}, 400), "context_length_exceeded"),
        (({"error": "busy"}, 429), "overloaded"),
        ((b"<html>", 502), "engine_error"),
    ],
)
def test_a_refusal_comes_before_any_other_event(attach, server, refusal, code):
    server.refusal = refusal
    answer = run(attach("openai"), HELLO)
    assert (answer.accepted, answer.last.code) == (answer.last, code)


def test_a_server_that_is_down_counts_as_a_crash_and_may_come_back(attach, server):
    engine = attach("vllm")
    server.fault, server.healthy = (1, "cut"), False
    assert run(engine, HELLO).last.code == "engine_crashed"
    assert run(engine, HELLO).finish == "stop"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cancel_stops_the_servers_work(attach, server, backend):
    engine, task, sink = attach(backend), make_task(HELLO), Sink()
    server.fault = 1, "hang"
    engine.submit(task, sink)
    sink.wait_until(lambda: len(sink.events(task)) == 2)
    engine.cancel(task.id)
    assert server.hung_up.wait(60)
    if backend == "sglang":
        wait_until(lambda: server.bodies("/abort_request"))
        assert server.bodies("/abort_request") == [{"rid": server.bodies("/generate")[0]["rid"]}]


def test_unloading_ends_what_runs(attach, server):
    engine, task, sink = attach("vllm"), make_task(HELLO), Sink()
    server.fault = 1, "hang"
    engine.submit(task, sink)
    engine.unload_model()
    assert sink.answer(task).last.code == run(engine, HELLO).last.code == "unavailable"
    server.fault = None
    engine.load_model()
    assert run(engine, HELLO).finish == "stop"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "needs a key. Check engines.llm.api_key"),
        ({"api_key": "wrong"}, "refused the key"),
        ({"api_key": "right", "model_id": "other"}, "does not serve other. .* its models: acme/chat"),
        ({"server_url": "ftp://host"}, "server_url .* must start with http"),
        ({"server_url": None}, "needs server_url"),
    ],
)
def test_a_wrong_setting_is_named(attach, server, keys, cause):
    server.key = "right"
    with pytest.raises(GpupoolError, match=cause):
        attach("openai", **keys)


def test_a_server_that_is_not_running_is_named(attach, server):
    server.stop()
    with pytest.raises(GpupoolError, match=f"Cannot use the server at {server.url}"):
        attach("vllm")


def test_the_model_is_found_as_the_server_names_it(attach, server, load):
    server.models = [{"id": "smol:latest"}]
    assert attach("openai", model_id=None, server_url=f"{server.url}/v1/").describe().model == "smol:latest"
    run(attach("openai", model_id="Smol"), HELLO)
    run(load(backend="sglang", sglang={"use_server_mode": True, "server_url": server.url}), HELLO)
    assert {body["model"] for _, body in server.requests if body and "model" in body} == {"smol:latest"}


async def seating(seats, *asks):
    """Who is seated, as each in turn leaves. An ask is a lane and a prompt's length."""
    seated, rounds = {}, []

    async def sit(number, lane, length):
        async with seats.take(SimpleNamespace(task=SimpleNamespace(lane=lane), ids=range(length))):
            seated[number] = asyncio.current_task()
            await asyncio.Future()

    waiting = [asyncio.create_task(sit(number, *ask)) for number, ask in enumerate(asks)]
    for _ in waiting:
        for _ in range(3):  # a turn each to leave, to be woken and to sit down
            await asyncio.sleep(0)
        rounds.append(list(seated))
        seated.pop(rounds[-1][0]).cancel()
    await asyncio.wait(waiting)
    return rounds


async def test_a_live_request_takes_the_next_seat():
    assert await seating(Seats(1), ("batch", 1), ("batch", 1), ("live", 1)) == [[0], [2], [1]]


async def test_prompts_that_would_not_fit_together_take_turns():
    assert await seating(Seats(4, 10), ("live", 6), ("live", 6), ("live", 2)) == [[0], [1, 2], [2]]
