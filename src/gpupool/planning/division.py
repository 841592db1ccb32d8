"""Dividing layers among hosts whose order is given."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

from gpupool.planning.costs import Costs, pace_of
from gpupool.planning.pool import Host, Stage

EVENNESS = 0.03  # the share of a token's computing that is given up to even the stages out
FEW = 8  # hosts whose every order can be tried


def divide(costs: Costs, order: Sequence[Host], layers: range) -> list[Stage] | None:
    """The division that is quickest for one token. None if the layers do not fit."""
    # For each boundary that the hosts so far can end at: the least seconds, and the boundaries that give it.
    best: dict[int, tuple[float, tuple[int, ...]]] = {layers.start: (0.0, (layers.start,))}
    for host in order:
        bandwidth, reached = pace_of(host).bandwidth, {}
        starts: deque[tuple[float, int, int]] = deque()  # the cheapest first, each with how far it reaches
        for end in range(min(best, default=layers.stop) + 1, layers.stop + 1):
            if end - 1 in best:
                price = best[end - 1][0] - costs.read[end - 1] / bandwidth
                while starts and starts[-1][0] >= price:
                    starts.pop()
                starts.append((price, end - 1, costs.reach(host, end - 1)))
            while starts and starts[0][2] < end:
                starts.popleft()
            if starts:
                price, start, _ = starts[0]
                reached[end] = (price + costs.read[end] / bandwidth, (*best[start][1], end))
        best = reached
    return _stages(costs, order, best[layers.stop][1]) if layers.stop in best else None


def even_out(costs: Costs, stages: Sequence[Stage]) -> list[Stage]:
    """Shift boundaries toward stages of equal time, since a batch goes at the pace of the slowest."""
    order = [costs.hosts[stage.host] for stage in stages]
    bounds = [stages[0].layers.start, *(stage.layers.end for stage in stages)]
    allowance = EVENNESS * sum(map(costs.compute, order, bounds, bounds[1:]))

    def times(index: int, bound: int) -> tuple[float, float]:
        """Of the two stages that meet at a boundary, were it there."""
        (left, right), start, end = order[index - 1 : index + 1], bounds[index - 1], bounds[index + 1]
        if not start < bound < end or costs.reach(left, start) < bound or costs.reach(right, bound) < end:
            return math.inf, math.inf
        return costs.compute(left, start, bound), costs.compute(right, bound, end)

    moved = True
    while moved:
        moved = False
        for index in range(1, len(order)):
            now = times(index, bounds[index])
            for bound in (bounds[index] - 1, bounds[index] + 1):
                then = times(index, bound)
                if max(then) < max(now) * (1 - 1e-9) and sum(then) - sum(now) <= allowance:
                    allowance -= sum(then) - sum(now)
                    bounds[index], moved = bound, True
                    break
    return _stages(costs, order, bounds)


def pack(costs: Costs, hosts: Sequence[Host], layers: range) -> list[Stage]:
    """As many of the layers as will fit, from the first, on few hosts. Speed does not count."""
    roomiest = sorted(hosts, key=lambda host: (-costs.reach(host, 1), -host.free))

    def fill(first: list[Host]) -> list[Stage]:
        stages, start = [], layers.start
        for host in (*first, *(each for each in roomiest if each not in first)):
            if start < (end := min(costs.reach(host, start), layers.stop)):
                stages.append(costs.stage(host, start, end))
                start = end
            if start == layers.stop:
                break
        return stages

    for host in reversed(roomiest):  # leave the larger ones for other gaps
        if costs.reach(host, layers.start) >= layers.stop:
            return fill([host])
    packings = [fill([])]
    if layers.start == 0:  # the head's own weights may fit in what some host could not have used for a layer
        heads = [host for host in roomiest if costs.reach(host, 0)]
        if not heads:
            return []
        packings.append(fill([min(heads, key=lambda host: costs.reach(host, 1) - costs.reach(host, 0))]))
    if len(hosts) <= FEW and not any(covers(stages, layers) for stages in packings):
        packings.append(fill(_furthest_order(costs, hosts, layers.start)))
    return max(packings, key=lambda stages: stages[-1].layers.end if stages else 0)


def _furthest_order(costs: Costs, hosts: Sequence[Host], start: int) -> list[Host]:
    """Where layers differ in size, the order matters."""
    best: list[tuple[int, list[Host]]] = [(start, [])]  # for each set of hosts, as bits
    for bits in range(1, 2 ** len(hosts)):
        lasts = ((host, *best[bits ^ 1 << number]) for number, host in enumerate(hosts) if bits >> number & 1)
        host, end, order = max(lasts, key=lambda last: costs.reach(last[0], last[1]))
        best.append((costs.reach(host, end), [*order, host]))
    return best[-1][1]


def covers(stages: Sequence[Stage], layers: range) -> bool:
    return bool(stages) and stages[-1].layers.end == layers.stop


def _stages(costs: Costs, order: Sequence[Host], bounds: Sequence[int]) -> list[Stage]:
    return [costs.stage(host, *ends) for host, ends in zip(order, pairwise(bounds), strict=True)]
