"""The bus may drop anything: a stream still finishes whole or fails, and no work is left running."""

import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from gpupool.protocol.events import Delta, Event, Output
from gpupool.protocol.frames import Credit, Events, Release, Submit
from gpupool.server.bus import Presence, Report
from gpupool.server.nats import open_nats
from tests.server.rig import QUICK, LossyBus, server, stalled, task, until


@pytest.fixture(params=["local", "nats"])
def pool(request, tmp_path):
    """On NATS it publishes on one connection and listens on another, so that every message goes through."""
    nats = request.getfixturevalue("nats") if request.param == "nats" else None

    @asynccontextmanager
    async def pool(**timing):
        async with AsyncExitStack() as stack:
            key, enter = random.randbytes(32), stack.enter_async_context
            ends = [await enter(open_nats(nats.url, key, QUICK)) for _ in range(2)] if nats else []
            rig = await enter(server(tmp_path, bus=LossyBus(*ends), **timing))
            await rig.add_worker()
            yield rig

    return pool


def holds(matches):
    return lambda frame: isinstance(frame, Events) and any(map(matches, frame.events))


async def test_submits_credits_and_final_events_are_repeated(pool):
    async with pool() as rig:
        for matches, tokens in (
            (lambda frame: isinstance(frame, Submit), 5),
            (lambda frame: isinstance(frame, Credit), 600),
            (holds(lambda event: event.final), 5),
        ):
            rig.bus.dropped.clear()
            rig.bus.drop_frames(3, matches)
            assert await rig.outcome(task(tokens=tokens)) == (list(range(tokens)), None)
            assert len(rig.bus.dropped) == 3
        assert len(rig.journal("submitted")) == 3


async def test_a_cancel_is_repeated(pool):
    async with pool() as rig:
        rig.bus.drop_frames(3, lambda frame: isinstance(frame, Release))
        async with rig.run(stalled()):
            pass
        await until(lambda: rig.journal("cancelled"))
        assert len(rig.bus.dropped) == 3


async def test_a_gap_is_mended_from_the_last_token_before_it(pool):
    async with pool() as rig:
        rig.bus.drop_frames(1, holds(lambda event: event.index == 4))
        assert await rig.outcome(task(tokens=9)) == (list(range(9)), None)
        assert rig.bus.frames(Submit)[-1].task.generated == {0: (0, 1, 2)}


async def test_a_stale_attempt_and_a_repeated_event_are_dropped(pool):
    async with pool() as rig:
        running = stalled(at=1)
        async with rig.run(running) as stream:
            outputs = aiter(stream)
            await anext(outputs)
            link = rig.offers("one")[0].worker.link
            owner = rig.dispatcher.seating.switchboard.subject
            for sender, attempt, index, text in (
                (link, 7, 2, "stale"),
                (link, 0, 1, "repeated"),
                ("link.other", 0, 2, "another worker's"),
                (link, 0, 2, "next"),
            ):
                event = Event(running.id, attempt, index, Output((Delta(0, text=text),)))
                rig.bus.publish(owner, Report(sender, Events([event])))
            assert (await anext(outputs)).deltas[0].text == "next"
            assert Release((running.id, 7)) in rig.bus.frames(Release)


async def test_an_outage_fails_the_stream_and_its_work_stops_afterwards(pool):
    async with pool(silence=0.5, unread=0.5, resume_wait=0.1) as rig:
        outcome = await rig.begin(task(tokens=10**9))
        rig.bus.drops = lambda message: True
        assert (await outcome)[1].code == "unavailable"
        await until(lambda: not rig.dispatcher.ready and rig.journal("cancelled"))
        rig.bus.drops = lambda message: False
        await until(lambda: rig.dispatcher.ready)
        assert await rig.outcome(task(tokens=2)) == ([0, 1], None)


async def test_a_worker_that_is_present_but_unheard_fails_the_stream(pool):
    async with pool(silence=0.3) as rig:
        outcome = await rig.begin(stalled())
        rig.bus.drops = lambda message: not isinstance(message, Presence)
        assert (await outcome)[1].code == "unavailable"


async def test_a_long_prefill_is_not_silence(pool):
    async with pool(silence=0.2) as rig:
        outcome = await rig.begin(stalled(at=0))
        await until(lambda: len(rig.bus.frames(Credit)) > 30)
        assert not outcome.done()
        outcome.cancel()


async def test_random_loss_changes_no_answer_and_leaks_no_seat(pool):
    chance = random.Random(1)
    async with pool() as rig:
        await rig.add_worker("two")
        rig.bus.drops = lambda message: chance.random() < 0.2
        lengths = range(1, 41)
        outcomes = await asyncio.gather(*(rig.outcome(task(tokens=length)) for length in lengths))
        assert outcomes == [(list(range(length)), None) for length in lengths]
        assert any(frame.task.generated for frame in rig.bus.frames(Submit))
        await until(lambda: not rig.dispatcher.seating.switchboard.attempts())
        assert [(offer.tasks, offer.urgent) for offer in rig.dispatcher.pool.offers()] == [(0, 0)] * 2
