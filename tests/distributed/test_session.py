"""Sessions and their manager, over a channel that hands steps straight to engines and can be made to fail."""

import asyncio

import numpy as np
import pytest
import torch

from gpupool import distributed
from gpupool.distributed import (
    BlockRange,
    DistributedInferenceSession,
    Route,
    SessionConfig,
    SessionError,
    SessionManager,
    SessionState,
    WorkerInfo,
    serialize_tensor,
)
from gpupool.protocol.routes import RouteView, StepReply
from tests.distributed.test_hidden import step

AWAY = SessionError("The worker is away.", "unavailable", passing=True)


class Line:
    """Each head is the same engine, with sessions of its own."""

    def __init__(self, engine):
        self.engine, self.head, self.build, self.open = engine, "a", "one", 0
        self.faults, self.sent, self.delay = [], [], 0
        self.route = Route(self.view(), self.connect)

    def view(self):
        return RouteView("m", (WorkerInfo(self.head, self.head, BlockRange(0, 4)),), 1024, self.build)

    def connect(self):
        self.open += 1
        return self

    async def close(self):
        self.open -= 1

    async def find(self, model):
        return self.view()

    async def step(self, request):
        self.sent.append(request)
        await asyncio.sleep(self.delay)
        if fault := (self.faults.pop(0) if self.faults else None) or (request.head != self.head and AWAY):
            raise fault
        name = request.head + request.session
        result = step(self.engine, request.states, request.position, name, request.max_length)
        if hasattr(result, "code"):
            raise SessionError(result.message, result.code)
        return StepReply(b"" if result is None else serialize_tensor(result), self.build)

    def forget(self):
        step(self.engine, None, session=self.sent[-1].head + self.sent[-1].session)

    def session(self, **config):
        return DistributedInferenceSession(SessionConfig("m", **config), self.route)


@pytest.fixture
def line(whole, monkeypatch):
    monkeypatch.setattr("gpupool.distributed.session._FIRST_PAUSE", 0)
    yield (line := Line(whole))
    assert line.open == 0


def assert_close(result, expected):
    torch.testing.assert_close(torch.as_tensor(result), expected, atol=1e-3, rtol=1e-4)


async def test_steps_take_arrays_and_batches_of_one_in_pieces_and_can_go_back(line, states, monkeypatch):
    inputs, expected = states
    monkeypatch.setattr("gpupool.distributed.session._REQUEST_BYTES", 8 * 64 * 4)
    async with line.session() as session:
        assert_close(await session.step(inputs[None, :20]), expected[None, :20])
        assert [request.position for request in line.sent] == [0, 8, 16]
        await session.step(torch.ones(5, 64))
        session.position = 18
        with pytest.raises(ValueError, match="from 0 to 18"):
            session.position = 19
        line.forget()
        result = await session.step(inputs[18:22].numpy())
        assert isinstance(result, np.ndarray)
        assert_close(result, expected[18:22])
        stats = session.get_stats()
        assert (session.position, stats["total_tokens"], stats["total_steps"], stats["retries"]) == (
            22,
            29,
            3,
            1,
        )
        assert stats["avg_latency_ms"] == pytest.approx(stats["total_latency_ms"] / 3)
    assert (session.state, line.engine.get_status()["pages_in_use"]) == (SessionState.CLOSED, 0)
    with pytest.raises(SessionError, match="closed"):
        await session.step(inputs[:1])


async def test_history_is_replayed_on_a_new_head_and_again_if_that_fails_too(line, states):
    inputs, expected = states
    async with line.session() as session:
        await session.step(torch.ones(12, 64))
        line.head, session.position = "b", 0
        await session.step(inputs[:10])
        line.head, line.faults = "a", [None, AWAY]  # which still holds the ones
        assert_close(await session.step(inputs[10:12]), expected[10:12])
        assert (session.route[0].name, session.get_stats()["retries"]) == ("a", 3)
        line.build = "two"
        with pytest.raises(SessionError, match="another build"):
            await session.step(inputs[12:13])
        assert session.state == SessionState.ERROR


async def test_no_retries_means_one_real_try_and_a_slow_step_completes(line, states):
    inputs, expected = states
    async with line.session(max_retries=0, connect_timeout=0.01) as session:
        line.faults = [AWAY]
        with pytest.raises(SessionError, match="away"):
            await session.step(inputs[:3])
        assert len(line.sent) == 1
        line.delay = 0.05
        assert_close(await session.step(inputs[:3]), expected[:3])


async def test_without_history_a_passing_fault_is_survived_and_a_loss_is_an_error(line, states):
    inputs, expected = states
    async with line.session(keep_history=False) as session:
        await session.step(inputs[:3])
        line.faults = [AWAY]
        assert_close(await session.step(inputs[3:5]), expected[3:5])
        line.forget()
        with pytest.raises(SessionError, match="no history"):
            await session.step(inputs[5:6])
        assert session.state == SessionState.ERROR


async def test_a_refused_or_cancelled_step_changes_nothing(line, states):
    inputs, expected = states
    async with line.session(max_length=10) as session:
        await session.step(inputs[:4])
        for bad, words in [
            (inputs[:7], "max_length is 10"),
            (inputs[:2, :63], "rows, 64"),
            (inputs[:0], "at least one row"),
            (inputs[:4].view(2, 2, 64), "one sequence"),
            (inputs[:2].long(), "floating-point"),
        ]:
            with pytest.raises(SessionError, match=words):
                await session.step(bad)
        line.delay = 60
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.step(inputs[:2]), 0.01)
        line.delay = 0
        assert_close(await session.step(inputs[4:6]), expected[4:6])
        assert session.get_stats()["retries"] == 0


async def test_a_route_that_never_comes_times_out(line):
    line.find = lambda model: asyncio.Future()
    with pytest.raises(SessionError, match=r"No route to m came within 0\.01 s"):
        await line.session(connect_timeout=0.01).setup()


async def test_a_full_manager_makes_room_from_dead_and_idle_sessions_only(line, states):
    async with SessionManager(max_sessions=3) as manager:

        def create():
            return manager.create_session(SessionConfig(), line.route)

        *made, refused = await asyncio.gather(*(create() for _ in range(4)), return_exceptions=True)
        assert "All 3 sessions are in use" in str(refused)
        closed, broken, idle = made
        await closed.close()
        line.build = "two"
        with pytest.raises(SessionError):
            await broken.step(states[0][:1])
        idle.last_used -= manager.idle_seconds + 1
        live = await asyncio.gather(*(create() for _ in range(3)))
        assert {session.state for session in made} == {SessionState.CLOSED}
        await manager.close_session(live[0].session_id)
        found = [await manager.get_session(session.session_id) for session in (idle, *live)]
        assert found == [None, None, *live[1:]]
    assert len(manager) == 0


def test_every_public_name_is_there():
    assert all(hasattr(distributed, name) for name in distributed.__all__)
