"""The owner's limits on how many tasks are taken."""

from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from gpupool.config import LoadControlConfig
from gpupool.worker.quota import HOUR, Quota


@given(st.integers(0, 100), st.integers(1, 300))
def test_the_share_taken_is_the_acceptance_rate_to_within_one_task(percent, offers):
    quota = Quota(LoadControlConfig(acceptance_rate=percent / 100))
    taken = sum(quota.take(0) is None for _ in range(offers))
    assert 0 <= 100 * taken - percent * offers < 100


@given(st.integers(1, 5), st.lists(st.integers(0, 2000), max_size=40))
def test_no_hour_holds_more_than_the_limit_and_a_refusal_says_when_to_come_back(limit, gaps):
    quota, taken = Quota(LoadControlConfig(max_jobs_per_hour=limit)), []
    for now in accumulate(gaps):
        refusal = quota.take(now)
        assert (refusal is None) == (sum(now - each < HOUR for each in taken) < limit)
        if refusal:
            assert quota.rest(now + refusal.retry_after - 1)
            assert not quota.rest(now + refusal.retry_after)
        else:
            taken.append(now)


def test_a_rest_follows_each_task_and_a_declined_task_uses_up_nothing():
    quota = Quota(LoadControlConfig(cooldown_seconds=10, max_jobs_per_hour=2, acceptance_rate=0.5))
    assert quota.take(0) is None
    quota.ended(5)
    assert quota.take(11).retry_after == 4
    assert quota.take(15).retry_after is None
    assert quota.take(15) is None
    assert "max_jobs_per_hour" in quota.take(16).message
