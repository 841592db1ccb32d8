"""Which texts share a step, and which of those share a forward pass: pure functions of their lengths."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest


def share(queues: Sequence[Iterable[int]], budget: int) -> list[int]:
    """How many to take from the front of each queue of lengths. They take turns until the budget is spent.

    So a short request waits for one step of a long one, and never for all of it.
    """
    counts = [0] * len(queues)
    for turn in zip_longest(*queues):
        for queue, length in enumerate(turn):
            if length is not None:
                if budget <= 0:
                    return counts
                budget -= length
                counts[queue] += 1
    return counts


def groups(lengths: Sequence[int], slack: int) -> list[list[int]]:
    """The indexes, longest first, in groups whose padding is at most `slack`: the cost of another pass."""
    found: list[list[int]] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        if found and (padding := padding + lengths[found[-1][0]] - lengths[index]) <= slack:
            found[-1].append(index)
        else:
            found.append([index])
            padding = 0
    return found
