"""A head, whole or split, runs sessions' hidden states beside chat."""

import itertools
from array import array

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpupool.distributed.tensors import deserialize_tensor, serialize_tensor
from gpupool.protocol.media import EmbedTask, HiddenTask
from gpupool.protocol.rings import BlockRange
from gpupool.runtime.pages import PagedKVCache, PageTable
from gpupool.runtime.sessions import IDLE_SECONDS, SessionError, Sessions, SessionStep
from tests.distributed.circle import Circle, loaded
from tests.engines.scripted import Sink, make_task, run

CHAT = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
_ids = itertools.count()


def step(engine, states, position=0, session="s", max_length=1000, **fields):
    """The result, or the failure."""
    data = serialize_tensor(states) if isinstance(states, torch.Tensor) else states
    task, sink = (
        HiddenTask(session, position, max_length, data, id=f"step{next(_ids)}", model="m", **fields),
        Sink(),
    )
    engine.submit(task, sink)
    last = sink.answer(task).last
    if result := getattr(last, "result", None):
        return deserialize_tensor(result.states) if result.states else None
    return last


@pytest.fixture(params=["whole", "split"])
def head(request, whole, parts):
    if request.param == "whole":
        yield whole
        return
    with Circle(*parts) as circle:
        yield circle.head
        assert circle.whole


def test_steps_equal_transformers_beside_a_chat_and_can_be_cut_back(head, states):
    inputs, expected = states
    alone, chat, sink = run(head, **CHAT), make_task(**CHAT), Sink()
    head.submit(chat, sink)
    first = step(head, inputs[:280])  # two chunks
    step(head, torch.ones(9, 64, dtype=torch.bfloat16), 280)
    rest = [step(head, inputs[at : at + 10], at) for at in (280, 290)]
    torch.testing.assert_close(torch.cat([first, *rest]), expected, atol=1e-3, rtol=1e-4)
    assert sink.answer(chat).tokens == alone.tokens
    assert step(head, None) is None
    assert step(head, inputs[:1], 5).code == "not_found"
    assert head.get_status()["pages_in_use"] == 0


def test_a_bad_step_is_refused_and_its_session_goes_on(head, states):
    inputs, expected = states
    step(head, inputs[:20])
    for bad, code, words in [
        ({"states": serialize_tensor(inputs[:2])[:-1]}, "invalid_request", "512 bytes, but 511"),
        ({"states": inputs[:2, :63]}, "invalid_request", "[rows, 64]"),
        ({"states": inputs[:0]}, "invalid_request", "at least one row"),
        ({"states": inputs[:2].int()}, "invalid_request", "floating-point"),
        ({"states": inputs[:2] * torch.nan}, "invalid_request", "NaN"),
        ({"states": inputs[:2], "position": -1}, "invalid_request", "negative"),
        ({"states": inputs[:2], "position": 21}, "not_found", "holds 20 rows"),
        ({"states": inputs[:2], "position": 20, "cache_salt": "another key"}, "not_found", "holds 0 rows"),
        (
            {"states": inputs[:9], "position": 2, "max_length": 10},
            "context_length_exceeded",
            "max_length is 10",
        ),
        ({"states": inputs[:2], "position": 1023, "max_length": 2000}, "context_length_exceeded", "is 1024"),
    ]:
        failure = step(head, **bad)
        assert (failure.code, words in failure.message) == (code, True), failure
    torch.testing.assert_close(step(head, inputs[20:22], 20), expected[20:22], atol=1e-3, rtol=1e-4)
    step(head, None)


def test_each_members_range_runs_on_its_own(parts, states):
    hidden, expected = (each[:20] for each in states)
    with Circle(*parts) as circle:
        for engine in parts:
            hidden = step(circle.head, hidden, layers=engine.describe().part.layers)
        assert step(circle.head, hidden, 20).code == "not_found"
        assert "0:1, 1:3, 3:4" in step(circle.head, hidden, layers=BlockRange(0, 2)).message
    torch.testing.assert_close(hidden, expected, atol=1e-3, rtol=1e-4)


def test_a_session_whose_result_is_nan_breaks_no_ring(parts, states, monkeypatch):
    monkeypatch.setattr(parts[1]._member.model.shards[0], "forward", lambda step, hidden: hidden * torch.nan)
    with Circle(*parts) as circle:
        assert "not finite" in step(circle.head, states[0][:2]).message
        assert circle.whole


def test_idle_sessions_make_room_for_others_and_for_chat(folder, states):
    inputs = states[0]
    with loaded(folder, kv_cache_gb=64 * 4 * 256 / 2**30) as engine:  # four pages
        for session in "abc":
            assert len(step(engine, inputs[:20], session=session)) == 20
        assert step(engine, inputs[20:21], 20, "a").code == "not_found"
        assert len(step(engine, inputs[20:21], 20, "b")) == 1
        assert len(run(engine, tuple(range(3, 23)), **CHAT).tokens) == 40
        assert step(engine, inputs[20:21], 20, "c").code == "not_found"


def test_a_task_of_another_type_is_refused(whole):
    task, sink = EmbedTask(("text",), id="embed", model="m"), Sink()
    whole.submit(task, sink)
    assert sink.answer(task).last.code == "invalid_request"


def test_a_session_expires_and_one_with_no_room_loses_nothing():
    now, cache = [0.0], PagedKVCache(3)
    sessions = Sessions(cache, 64, lambda: now[0])
    cache.open(PageTable(array("i", range(20)), ""), 0)
    sessions.add(SessionStep(1, "s", 0, torch.ones(10, 1)))
    sessions.commit(plan := sessions.plan(), plan.hidden)
    with pytest.raises(SessionError, match="no room"):
        sessions.add(SessionStep(2, "s", 2, torch.ones(20, 1)))
    sessions.add(SessionStep(3, "s", 10, torch.ones(1, 1)))
    sessions.commit(plan := sessions.plan(), plan.hidden)
    now[0] += IDLE_SECONDS + 1
    assert (sessions.plan(), cache.available) == (None, 1)


@given(
    st.lists(
        st.tuples(st.sampled_from("aaappcxz"), st.integers(0, 2), st.integers(0, 40), st.integers(1, 40))
    )
)
def test_any_order_of_calls_gives_each_step_its_own_rows_and_leaks_no_page(calls):
    cache, flying, inputs = PagedKVCache(6), [], {}
    sessions = Sessions(cache, 16)
    for number, (call, name, position, rows) in enumerate(calls):
        if call == "a":
            inputs[number] = torch.arange(rows)[:, None] + 100.0 * number
            try:
                sessions.add(SessionStep(number, name, position * (position % 2), inputs[number]))
            except SessionError:
                continue
        elif call == "p" and (plan := sessions.plan()):
            pages = [page for span in plan.step.spans for page in span.pages]
            assert len(pages) == len(set(pages))
            flying.append(plan)
        elif call == "c" and flying:
            for progress in sessions.commit(flying[0], flying.pop(0).hidden):
                assert torch.equal(progress.states, inputs.pop(progress.id))
        elif call == "x":
            sessions.cancel(position)
        elif call == "z":
            sessions.close(name)
    sessions.clear()
    assert (cache.available, sessions.busy) == (6, False)
