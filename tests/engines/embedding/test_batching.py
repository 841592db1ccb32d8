"""Properties of the choice of what runs together."""

from hypothesis import given
from hypothesis import strategies as st

from gpupool.engines.embedding.batching import groups, share

LENGTHS = st.lists(st.integers(1, 512), max_size=20)


@given(st.lists(LENGTHS, max_size=6), st.integers(1, 4096))
def test_queues_take_turns_until_the_budget_is_spent(queues, budget):
    counts = share(queues, budget)
    taken = [length for queue, count in zip(queues, counts, strict=True) for length in queue[:count]]
    unfinished = [count for queue, count in zip(queues, counts, strict=True) if count < len(queue)]
    assert sum(taken) - max(taken, default=0) < budget
    if unfinished:
        assert sum(taken) >= budget
        assert max(counts) - min(unfinished) <= 1


@given(LENGTHS, st.integers(0, 512))
def test_each_text_is_in_one_group_with_bounded_padding(lengths, slack):
    found = groups(lengths, slack)
    assert sorted(index for group in found for index in group) == list(range(len(lengths)))
    for group in found:
        sizes = [lengths[index] for index in group]
        assert max(sizes) * len(sizes) - sum(sizes) <= slack
    assert len(found) <= len(set(lengths))
