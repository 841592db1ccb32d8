"""The order in which waiting tasks are served."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.protocol.events import TaskError
from gpupool.server.dispatch.demand import Demand, Needs
from gpupool.server.dispatch.queue import KEY_SHARE, LANES, MAX_WAITING, OVERDUE, FairQueue


class Waiter:
    def __init__(self, key="k", user=None, lane="live", priority=0, returning=False):
        self.demand, self.returning = Demand(Needs("m", lane=lane), key, user, priority), returning


def filled(waiters):
    queue = FairQueue()
    for waiter in waiters:
        queue.add(waiter)
    return queue


def serve(queue):
    while waiter := next(iter(queue), None):
        queue.serve(waiter)
        yield waiter


WAITERS = st.builds(
    Waiter,
    st.sampled_from("abc"),
    st.sampled_from("xy"),
    st.sampled_from(LANES),
    st.integers(0, 2),
    st.booleans(),
)


@given(st.lists(st.tuples(WAITERS, st.booleans()), max_size=40))
def test_each_that_stays_is_served_once(arrivals):
    queue = filled(waiter for waiter, _ in arrivals)
    for waiter, leaves in arrivals:
        if leaves:
            queue.remove(waiter)
    assert Counter(serve(queue)) == Counter(waiter for waiter, leaves in arrivals if not leaves)
    assert queue.lanes() == []


@pytest.mark.parametrize("level", ["key", "user"])
@given(st.lists(st.sampled_from("abcd"), max_size=40))
def test_keys_and_users_take_turns_however_much_each_sends(level, names):
    served, left = Counter(), Counter(names)
    for waiter in serve(filled(Waiter(**{level: name}) for name in names)):
        name = getattr(waiter.demand, level)
        assert served[name] == min(served[each] for each in +left)
        served[name] += 1
        left[name] -= 1


def test_a_key_gains_nothing_by_having_many_users():
    queue = filled([*(Waiter("a", user) for user in "xyz"), Waiter("b"), Waiter("b")])
    assert [waiter.demand.key for waiter in serve(queue)] == list("ababa")


def test_lanes_then_returning_tasks_then_priority_within_a_key():
    order = [
        Waiter(returning=True),
        Waiter(),
        Waiter("a", lane="job", priority=1),
        Waiter("b", lane="job", priority=9),
        Waiter("a", lane="job"),
        Waiter(lane="batch", returning=True),
    ]
    assert list(serve(filled(order[index] for index in (5, 4, 3, 2, 1, 0)))) == order


@pytest.mark.parametrize(("above", "below"), [("live", "job"), ("job", "batch")])
def test_no_lane_starves(above, below):
    queue = filled(Waiter(lane=lane) for lane in [below] * 2 + [above] * 3 * OVERDUE)
    turn = [above] * OVERDUE
    assert [waiter.demand.needs.lane for waiter in serve(queue)] == [*turn, below, *turn, below, *turn]


def test_a_key_past_its_share_and_a_full_pool_are_told_apart():
    queue = filled(Waiter(str(number // KEY_SHARE)) for number in range(MAX_WAITING))
    for key, code in (("0", "rate_limited"), ("new", "overloaded")):
        with pytest.raises(TaskError) as refusal:
            queue.add(Waiter(key))
        assert (refusal.value.failure.code, refusal.value.failure.retry_after) == (code, 5)
    queue.add(Waiter("0", returning=True))
    queue.add(Waiter("0", lane="batch"))
