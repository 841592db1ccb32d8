"""Credits and deadlines for one task's events."""

from gpupool.protocol.events import Delta, Event, Failed, Output
from gpupool.protocol.frames import WINDOW
from gpupool.worker.outflow import MAX_BACKLOG, Outflow


def output(index, deltas=1, last=False):
    return Event("t", 0, index, Output((Delta(0),) * deltas, last))


def out_of_credit():
    outflow = Outflow(("t", 0), patience=3)
    sent = [event for index in range(WINDOW + 5) for event in outflow.add(output(index))]
    assert len(sent) == WINDOW
    return outflow


def test_credits_are_cumulative_so_a_late_or_repeated_one_changes_nothing():
    outflow = out_of_credit()
    assert outflow.grant(WINDOW + 2) == [output(WINDOW), output(WINDOW + 1)]
    assert outflow.grant(WINDOW + 2) == outflow.grant(WINDOW + 1) == []


def test_a_slow_reader_is_not_timed_out_while_it_takes_anything():
    outflow = out_of_credit()
    for taken in range(1, 5):
        assert [outflow.beat() for _ in range(3)] == [[], [], []]
        outflow.grant(WINDOW + taken)
    *_, (failure,) = (outflow.beat() for _ in range(4))
    assert (failure.index, failure.body.code) == (WINDOW + 4, "timeout")


def test_the_backlog_is_bounded():
    (failure,) = out_of_credit().add(output(WINDOW + 5, deltas=MAX_BACKLOG))
    assert (failure.index, failure.body.code) == (WINDOW, "timeout")


def test_a_failure_waits_behind_the_tokens_before_it():
    outflow = out_of_credit()
    failure = Event("t", 0, WINDOW + 5, Failed("engine_error", "crashed"))
    assert outflow.add(failure) == []
    assert outflow.grant(WINDOW + 5)[-2:] == [output(WINDOW + 4), failure]


def test_a_final_event_is_repeated_until_patience_ends():
    outflow = Outflow(("t", 0), patience=3)
    final = outflow.add(output(0, last=True))
    assert [outflow.beat() for _ in range(3)] == [[], final, final]
    assert not outflow.abandoned
    outflow.beat()
    assert outflow.abandoned
