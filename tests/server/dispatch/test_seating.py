"""Waiting for a seat: turns, loads, refusals, and what a client is told when none comes."""

import asyncio

import pytest

from gpupool.api.service import Caller
from gpupool.protocol.events import Failed, TaskError
from gpupool.protocol.frames import Lending, Load
from gpupool.server.terms import Outlook, Terms
from tests.server.dispatch.puppets import settle

JOB = Terms("job")


async def test_work_waits_on_the_server_and_keys_take_turns(stage):
    worker = await stage.worker(max_batch=1)
    clients = [await stage.ask(key=key) for key in "aaaab"]
    for index in (0, 1, 4, 2, 3):
        assert list(worker.held) == [clients[index].id]
        await worker.end(clients[index])
    assert all(client.done for client in clients)


async def test_a_task_that_cannot_start_holds_up_no_other(stage):
    await stage.worker("own", max_batch=1)
    guest = await stage.worker("guest", guest=True, max_batch=1)
    await stage.ask()
    running, private, open_ = [await stage.ask(allow_guests=allow) for allow in (True, False, True)]
    await guest.end(running)
    assert (private.route, open_.route) == (None, "guest")


async def test_a_client_that_hangs_up_gives_back_its_place_or_its_seat(stage):
    worker = await stage.worker(max_batch=1)
    running, waiting, late, last = [await stage.ask() for _ in range(4)]
    waiting.reading.cancel()
    running.reading.cancel()
    await asyncio.sleep(0)
    late.reading.cancel()  # in the moment when it is given the seat
    await settle()
    assert list(worker.held) == [last.id]
    assert waiting.id not in [task.id for task in worker.submitted]


async def test_finished_choices_give_their_room_back(stage):
    worker = await stage.worker(max_batch=2)
    many, other = await stage.ask(n=2), await stage.ask()
    assert other.route is None
    await worker.give(many, 1, finish="stop", last=False)
    assert other.route == "w"


async def test_a_live_request_starts_beside_a_full_batch(stage):
    worker = await stage.worker(max_batch=4)
    lines = [await stage.ask(lane="batch") for _ in range(7)]
    assert [task.lane for task in worker.held.values()] == ["batch"] * 5
    chat = await stage.ask()
    assert list(worker.held) == [client.id for client in (*lines[:5], chat)]


async def test_a_live_request_takes_an_owners_seat_from_a_batch_line_which_loses_nothing(stage):
    worker = await stage.worker(lending=Lending(seats=2))
    old, young, queued = [await stage.ask(lane="batch") for _ in range(3)]
    await worker.give(young, 5, 6)
    chat = await stage.ask()
    assert list(worker.held) == [old.id, chat.id]
    assert young.stream.stalled
    await stage.pass_seconds(1)
    await worker.end(chat)
    assert worker.held[young.id].generated == {0: (5, 6)}
    await worker.give(young, 7, finish="stop")
    assert (young.tokens, young.done, queued.route) == ([5, 6, 7], True, "w")


async def test_a_conversation_returns_to_its_worker_and_another_key_does_not(stage):
    for name in ("one", "two"):
        await stage.worker(name)
    first = await stage.ask("word " * 2000)
    assert (await stage.ask("word " * 2000 + "more")).route == first.route
    assert (await stage.ask("word " * 2000, key="other")).route != first.route


async def test_a_region_is_a_preference_unless_the_terms_forbid_others(stage):
    await stage.worker("far", region="oceania")
    await stage.worker("near", region="Europe-West", max_batch=1)
    assert [(await stage.ask(region="europe-west")).route for _ in range(2)] == ["near", "far"]
    strict = Terms("job", cross_region=False)
    assert (await stage.ask(region="europe-west", terms=strict)).route is None
    assert "region 'garage'" in (await stage.ask(region="garage", terms=strict)).failure.message
    caller = Caller("k", region="asia-east")
    assert [worker.worker for worker in stage.dispatcher.eligible(caller)] == ["far", "near"]


async def test_an_idle_model_is_asked_for_until_it_loads_and_on_one_worker_at_a_time(stage):
    one, two = [await stage.worker(name, state="idle") for name in ("one", "two")]
    clients = [await stage.ask(lane="job") for _ in range(3)]
    assert (one.loads, two.loads) == ([Load("M", "job")], [])
    await stage.pass_seconds(3)
    assert (len(one.loads), len(two.loads)) == (3, 1)
    await two.change(state="loading")
    await stage.pass_seconds(30)
    await two.change(state="ready")
    assert (len(one.loads), [client.route for client in clients]) == (3, ["two"] * 3)


@pytest.mark.parametrize("code", ["declined", "overloaded"])
async def test_a_refused_task_goes_elsewhere_at_once(stage, code):
    one, _ = await stage.worker("one"), await stage.worker("two")
    one.refusal = Failed(code, "Not now.")
    client = await stage.ask()
    assert (len(one.submitted), client.route, client.stream.recoveries) == (1, "two", 0)


@pytest.mark.parametrize("code", ["declined", "overloaded"])
async def test_refused_tasks_are_offered_again_without_spinning(stage, code):
    worker = await stage.worker()
    worker.refusal = Failed(code, "Not now.")
    clients = [await stage.ask() for _ in range(40)]
    await stage.pass_seconds(5)
    assert len(worker.submitted) <= 6 * 8
    worker.refusal = None
    await stage.pass_seconds(1)
    assert len(worker.held) == 8
    assert not any(client.error for client in clients)


async def test_a_worker_that_names_a_wait_is_left_alone_for_that_long(stage):
    worker = await stage.worker()
    worker.refusal = Failed("declined", "It is resting.", retry_after=5)
    first, second = await stage.ask(), await stage.ask()
    worker.refusal = None
    await stage.pass_seconds(4)
    assert len(worker.submitted) == 1
    await stage.pass_seconds(1)
    assert first.route == second.route == "w"

    worker.refusal = Failed("declined", "It has done its tasks for this hour.", retry_after=3000)
    await stage.ask()
    await stage.pass_seconds(1)
    failure = (await stage.ask()).failure
    assert (failure.code, failure.retry_after) == ("unavailable", 2999)
    assert failure.message.endswith("for this hour.")


@pytest.mark.parametrize(
    ("traits", "reason"),
    [
        ({"online": False}, "are offline"),
        ({"lending": Lending("paused", "its owner paused it")}, "paused: its owner paused it"),
        ({"guest": True}, "are all guests"),
        ({"state": "failed"}, "failed to load: no memory"),
    ],
)
async def test_a_model_whose_machines_are_away_is_refused_at_once_with_the_reason(stage, traits, reason):
    worker = await stage.worker(**traits)
    failure = (await stage.ask()).failure
    assert (failure.code, worker.submitted) == ("unavailable", [])
    assert reason in failure.message
    assert stage.dispatcher.outlook("m", Caller("k"), JOB) == Outlook(0, failure.message)
    assert await stage.dispatcher.models(Caller("k")) == []


async def test_a_key_learns_only_of_its_own_models(stage):
    await stage.worker()
    await stage.worker("other", model="Secret")
    failure = (await stage.ask(model="typo", models=frozenset({"m"}))).failure
    assert (failure.code, failure.message.endswith("models: M.")) == ("model_not_found", True)
    with pytest.raises(TaskError, match="no model"):
        stage.dispatcher.outlook("typo", Caller("k"), JOB)


async def test_a_wait_in_the_queue_has_a_deadline(stage):
    await stage.worker(max_batch=1)
    running, waiting = await stage.ask(), await stage.ask()
    await stage.pass_seconds(stage.timing.load_wait)
    assert waiting.error is None
    await stage.pass_seconds(1)
    assert (waiting.failure.code, running.error) == ("overloaded", None)


async def test_the_outlook_counts_room_and_lets_one_job_queue_behind_live_requests(stage):
    worker = await stage.worker(lending=Lending(seats=2))

    def room():
        return stage.dispatcher.outlook("m", Caller("k"), JOB).room

    assert room() == 2
    first, _ = await stage.ask(), await stage.ask()
    assert room() == 0
    await stage.ask()
    assert room() == 1
    await stage.ask(lane="job")
    assert room() == 0
    changed = stage.dispatcher.changed()
    await worker.end(first)
    await changed


async def test_draining_refuses_new_tasks_and_lets_the_others_finish(stage):
    worker = await stage.worker(max_batch=1)
    running, waiting = await stage.ask(), await stage.ask()
    draining = asyncio.create_task(stage.dispatcher.drain(600))
    assert "shutting down" in (await stage.ask()).failure.message
    await worker.end(running)
    assert not draining.done()
    await worker.end(waiting)
    assert (running.done, waiting.done, draining.done()) == (True, True, True)


async def test_draining_ends_with_an_error_for_whatever_outlasts_it(stage):
    await stage.worker(max_batch=1)
    clients = await stage.ask(), await stage.ask()
    await stage.dispatcher.drain(0)
    await settle()
    assert [client.failure.message for client in clients] == ["The server is shutting down."] * 2
