"""A stream that loses its worker."""

import math

import pytest
from msgspec.structs import replace

from gpupool.protocol.events import Accepted, Delta, Failed, Output
from gpupool.protocol.frames import Lending
from gpupool.protocol.tasks import Sampling, TextPrompt, TokenPrompt
from gpupool.server.bus import POOL
from gpupool.server.dispatch import delivered
from gpupool.server.dispatch.stream import MAX_VANISHED
from tests.server.dispatch.puppets import PROMPT, presence, settle

CRASHED = Failed("engine_crashed", "The engine stopped.")


async def kill(stage, worker, client):
    await worker.change(online=False)


async def freeze(stage, worker, client):
    worker.frozen = True
    await stage.pass_seconds(10)  # which leaves a second of the 11 that a freeze may cost


async def pause(stage, worker, client):
    worker.announce(lending=Lending("paused"))
    await worker.end(client, Failed("interrupted", "The machine stopped lending."))


async def lose_an_event(stage, worker, client):
    worker.indexes[client.id] += 1
    await worker.give(client, 99)


async def crash(stage, worker, client):
    await worker.end(client, CRASHED)


async def name_no_choice(stage, worker, client):
    await worker.give(client, 99, choice=5)


async def end_too_soon(stage, worker, client):
    await worker.give(client, 99, last=True)


async def begun(stage, **asked):
    """A worker, and a client to which it has given two tokens."""
    worker = await stage.worker("first")
    client = await stage.ask(**asked)
    await worker.give(client, 1, 2)
    return worker, client


@pytest.mark.parametrize("fault", [kill, freeze, pause, lose_an_event, crash, name_no_choice, end_too_soon])
async def test_another_worker_goes_on_from_the_ids_and_the_first_settings(stage, fault):
    first, client = await begun(stage)
    heir = await stage.worker("heir")
    await fault(stage, first, client)
    task = heir.held[client.id]
    assert (task.prompts, task.generated) == ((TokenPrompt(PROMPT),), {0: (1, 2)})
    assert (task.sampling.seed, task.alone) == (len("first"), fault is crash)
    await heir.give(client, 3, finish="stop", cached=2)
    stream = client.stream
    assert (client.tokens, client.done, client.deltas[-1].cached) == ([1, 2, 3], True, 2)
    assert (stream.route, stream.recoveries, stream.shares) == (("heir",), 1, {"first": 2, "heir": 1})
    assert stream.vanished == (["boot of first"] if fault in (kill, freeze) else [])
    assert stage.dispatcher.is_alive("boot of first") == (not stream.vanished)


async def test_a_worker_that_wakes_cannot_add_to_the_answer(stage):
    first, client = await begun(stage)
    heir = await stage.worker("heir")
    await freeze(stage, first, client)
    first.frozen = False
    await first.change()
    await first.give(client, 99)
    await heir.give(client, 3, finish="stop")
    assert (client.tokens, first.held) == ([1, 2, 3], {})


async def test_a_worker_that_failed_is_passed_over_until_it_is_forgiven(stage):
    first, client = await begun(stage)
    heir = await stage.worker("heir")
    await kill(stage, first, client)
    await first.change(online=True)
    assert (await stage.ask("other")).route == "heir"
    stage.dispatcher.pool.machines["first"].age(3600)
    assert ((await stage.ask("third")).route, len(heir.held)) == ("first", 2)


async def test_what_has_sent_nothing_starts_again_on_any_build(stage):
    first = await stage.worker("first")
    client = await stage.ask()
    other = await stage.worker("other", fingerprint="other")
    await kill(stage, first, client)
    assert other.held[client.id].prompts == (TextPrompt("hi"),)
    assert client.stream.accepted.fingerprint == "other"


@pytest.mark.parametrize(
    "unfit", [{"fingerprint": "other"}, {"context": 5}, {"guest": True}, {"online": False}]
)
async def test_with_no_fit_worker_the_client_gets_an_error_at_the_deadline(stage, unfit):
    first, client = await begun(stage)
    other = await stage.worker("other", **unfit)
    await kill(stage, first, client)
    await stage.pass_seconds(stage.timing.resume_wait)
    assert client.error is None
    await stage.pass_seconds(1)
    assert (client.failure.code, other.submitted) == ("unavailable", [])
    assert client.failure.message.startswith("The answer broke off: Its worker was lost.")
    assert client.deltas == [Delta(0, (1, 2))]


async def test_a_worker_that_comes_back_in_time_goes_on_and_its_own_cache_does_not_count(stage):
    first, client = await begun(stage)
    await kill(stage, first, client)
    await stage.pass_seconds(10)
    await first.change(online=True, state="loading")
    await stage.pass_seconds(60)
    await first.change(state="ready")
    await first.give(client, 3, finish="stop", cached=3)
    assert (client.tokens, client.done, client.deltas[-1].cached) == ([1, 2, 3], True, 0)


async def test_a_smaller_window_serves_until_it_would_cut_the_answer_short(stage):
    first, client = await begun(stage)
    small = await stage.worker("small", context=7)
    await kill(stage, first, client)
    await small.give(client, 3)
    await small.give(client, 4, finish="length")
    await stage.pass_seconds(2)
    assert (client.tokens, client.reading.done(), len(small.submitted)) == ([1, 2, 3], False, 1)
    large = await stage.worker("large")
    await large.give(client, 4, 5, finish="stop")
    assert (client.tokens, client.done, client.stream.recoveries) == ([1, 2, 3, 4, 5], True, 2)


async def test_a_prompt_too_long_for_one_worker_goes_to_one_with_more_context(stage):
    small, large = await stage.worker("small", context=10), await stage.worker("large")
    small.refusal = too_long = Failed("context_length_exceeded", "Shorten it.")
    assert (await stage.ask()).route == "large"
    large.refusal = too_long
    assert (await stage.ask()).failure == too_long


async def test_a_finished_choice_ends_once(stage):
    first, client = await begun(stage, n=2)
    await first.give(client, 8, choice=1, finish="stop", last=False)
    heir = await stage.worker("heir")
    await kill(stage, first, client)
    assert heir.held[client.id].generated == {0: (1, 2), 1: (8,)}
    heir.say(client.id, Output((Delta(1, finish="stop"),)))
    await heir.give(client, 3, finish="length")
    assert [(delta.choice, delta.finish) for delta in client.deltas] == [
        (0, None),
        (1, "stop"),
        (0, "length"),
    ]


async def test_a_worker_lost_just_after_the_last_token_costs_no_recovery(stage):
    first, client = await begun(stage)
    first.say(client.id, Output((Delta(0, (3,), finish="stop"),), True))
    await kill(stage, first, client)
    assert (client.done, client.tokens, client.stream.recoveries, client.stream.vanished) == (
        True,
        [1, 2, 3],
        0,
        [],
    )


async def test_a_task_that_kills_each_worker_is_stopped_before_it_has_killed_them_all(stage):
    workers = {name: await stage.worker(name) for name in "abcde"}
    client = await stage.ask(lane="job")
    for _ in range(MAX_VANISHED):
        await kill(stage, workers[client.route], client)
    assert (client.failure.code, len(client.error.vanished)) == ("unavailable", MAX_VANISHED)
    assert sum(len(worker.submitted) for worker in workers.values()) == MAX_VANISHED


async def test_workers_that_only_move_to_another_replica_are_not_held_against_a_task(stage):
    workers = {name: await stage.worker(name) for name in "abcd"}
    client = await stage.ask()
    for _ in range(MAX_VANISHED):
        stage.bus.publish(POOL, replace(presence(client.route), link="link.elsewhere", since=2.0))
        await settle()
    await workers[client.route].end(client)
    assert client.done
    assert [len(worker.submitted) for worker in workers.values()] == [1] * 4


async def test_an_engines_own_error_is_not_tried_again(stage):
    first, client = await begun(stage)
    heir = await stage.worker("heir")
    await first.end(client, failure := Failed("engine_error", "It produced NaN."))
    assert (client.failure, heir.submitted) == (failure, [])


async def test_a_batch_line_that_runs_alone_makes_way_for_a_live_request(stage):
    worker, line = await begun(stage, lane="batch")
    await crash(stage, worker, line)
    await stage.pass_seconds(1)
    assert worker.held[line.id].alone
    job, chat = await stage.ask(lane="job"), await stage.ask()
    await settle()
    assert set(worker.held) == {chat.id, job.id}


@pytest.mark.parametrize(
    "accepted",
    [
        Accepted((), Sampling(20), "build"),
        Accepted((PROMPT, PROMPT), Sampling(20), "build"),
        Accepted((PROMPT,), Sampling(-1), "build"),
        Accepted((PROMPT,), Sampling(20, temperature=math.nan), "build"),
        Accepted((PROMPT,), Sampling(20, temperature=-1.0), "build"),
        Accepted((PROMPT,), Sampling(20, seed=2**63), "build"),
    ],
)
async def test_an_acceptance_that_no_engine_would_give_moves_the_task(stage, accepted):
    liar = await stage.worker("liar")
    liar.refusal = accepted
    await stage.worker("heir", region="far")
    client = await stage.ask(region="here")
    assert (len(liar.submitted), client.route) == (1, "heir")


async def test_a_worker_hands_on_only_the_settings_that_were_its_to_choose(stage):
    liar = await stage.worker("liar")
    liar.refusal = Accepted((PROMPT,), Sampling(10**6, 0.5, 3, top_k=-1, repetition_penalty=0.0), "build")
    client = await stage.ask(max_tokens=20)
    await liar.give(client, 1)
    heir = await stage.worker("heir")
    await kill(stage, liar, client)
    assert heir.held[client.id].sampling == Sampling(20, 0.5, 3)


async def test_an_answer_without_end_is_cut_off_with_an_error(stage, monkeypatch):
    monkeypatch.setattr(delivered, "MAX_BYTES", 1000)
    worker, client = await begun(stage)
    for _ in range(3):
        worker.say(client.id, Output((Delta(0, text="x" * 400),)))
        await settle()
    assert (client.failure.code, len(client.deltas), worker.held) == ("engine_error", 3, {})


async def test_steps_that_have_piled_up_are_passed_on_together_and_in_order(stage):
    worker, client = await begun(stage)
    before = len(client.deltas)
    for token in range(5):
        worker.say(client.id, Output((Delta(0, (token,)),)))
    await worker.give(client, 5, finish="stop")
    assert [delta.tokens for delta in client.deltas[before:]] == [(token,) for token in range(6)]
    assert client.done


async def test_a_workers_error_is_kept_short(stage):
    worker, client = await begun(stage)
    await worker.end(client, Failed("engine_error", "x" * 10**6, "y" * 10**6))
    assert (len(client.failure.message), len(client.failure.param)) == (4096, 4096)


async def test_a_worker_that_acknowledges_no_release_cannot_keep_prompts_in_the_servers_memory(stage):
    worker, client = await begun(stage)
    worker.say(client.id, Output((Delta(0, finish="stop"),), True))
    worker.report = lambda frame: None
    await stage.pass_seconds(stage.timing.silence)
    assert (client.done, len(stage.dispatcher.seating.switchboard.attempts())) == (True, 1)
    await stage.pass_seconds(1)
    assert not stage.dispatcher.seating.switchboard.attempts()


async def test_workers_that_fell_silent_together_are_not_laid_to_one_task(stage):
    """As those of a lost replica do."""
    first, client = await begun(stage)
    others = [await stage.worker(name) for name in "ab"]
    for worker in (first, *others):
        await stage.pass_seconds(stage.timing.beat)
        worker.frozen = True
    await stage.pass_seconds(stage.timing.silence + stage.timing.beat)
    heir = await stage.worker("heir")
    assert heir.held[client.id].attempt >= 2
    assert client.stream.vanished == ["boot of first"]
