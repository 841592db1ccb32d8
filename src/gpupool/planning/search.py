"""Choosing and ordering the hosts for a run of layers.

This is a travelling salesman's problem, so a beam of paths is grown from each first host. Where the hosts are
few the beam is wide enough to hold every path.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gpupool.planning.costs import STEP_SECONDS, Costs, crowding, pace_of
from gpupool.planning.division import FEW, covers, divide, even_out, pack
from gpupool.planning.pool import Host, Stage

_EFFORT = 40_000  # paths tried, roughly
_BRANCHES = 7  # hosts tried as a path's next, beside the roomiest
_FINALISTS = 8
_DOUBT = 1.25  # how far an estimate for layers of several sizes may be out


class _Path(NamedTuple):
    promise: float  # its score. While it is too short: the score of a ring that went on in the same way
    order: tuple[int, ...]  # of hosts, by their numbers
    used: int  # the same, as bits
    end: int  # the layer that it reaches
    fixed: float  # seconds in hops and the output layer
    computing: float  # seconds in its layers, with each host full


def cover(
    costs: Costs, hosts: Sequence[Host], layers: range, before: Host | None = None, after: Host | None = None
) -> list[Stage] | None:
    """The best stages for these layers, between two others of a ring where those are known."""
    fallback = pack(costs, hosts, layers)
    if not covers(fallback, layers):
        return None
    search = _Search(costs, hosts, layers, before, after)
    orders = [[costs.hosts[stage.host] for stage in fallback], *search.best_orders(len(fallback))]
    divisions = (stages for order in orders if (stages := divide(costs, order, layers)))
    return even_out(costs, min(divisions, key=search.score))


class _Search:
    def __init__(
        self, costs: Costs, hosts: Sequence[Host], layers: range, before: Host | None, after: Host | None
    ) -> None:
        self._costs, self._layers, self._before, self._after = costs, layers, before, after
        self._is_ring = len(layers) == costs.model.layers
        self._smallest = min(layers, key=lambda layer: costs.model.weights(range(layer, layer + 1)))
        # Counting layers only approximates the time where they differ in size.
        self._exact = len(hosts) <= FEW and len(set(costs.model.layer_bytes[layers.start : layers.stop])) > 1
        self._best = math.inf
        mean_read = (costs.read[layers.stop] - costs.read[layers.start]) / len(layers)
        rooms = [(host, self._room(host)) for host in hosts]
        self._hosts = [host for host, room in rooms if room]
        self._rooms = [room for _, room in rooms if room]  # layers that each holds, unless it is the head
        self._layer_seconds = [mean_read / pace_of(host).bandwidth for host in self._hosts]
        self._roomiest = sorted(range(len(self._hosts)), key=lambda number: -self._rooms[number])
        self._hops = [[costs.hop(source, target) for target in self._hosts] for source in self._hosts]
        self._out = [costs.hop(host, after) if after else 0.0 for host in self._hosts]
        self._onward = [self._by_merit(hops) for hops in self._hops]

    def best_orders(self, least_stages: int) -> list[list[Host]]:
        starts = sorted(self._starts())
        width = _EFFORT // (least_stages * _BRANCHES)
        quickest = min(self._layer_seconds) * len(self._layers) + STEP_SECONDS
        found: list[_Path] = []
        for start in starts[:width]:
            beam = [start]
            while beam:
                found += (path for path in beam if path.end == self._layers.stop)
                found = heapq.nsmallest(_FINALISTS, found)
                longer: dict[tuple[int, int, int], _Path] = {}
                for path in beam:
                    if (
                        not found
                        or (path.fixed + quickest) * crowding(len(path.order) + 1) < found[0].promise
                    ):
                        for each in self._extend(path):
                            key = each.used, each.order[-1], each.end
                            longer[key] = min(longer.get(key, each), each)
                beam = heapq.nsmallest(max(width // len(starts), 1), longer.values())
        return [[self._hosts[number] for number in path.order] for path in found]

    def score(self, stages: list[Stage]) -> float:
        costs = self._costs
        if self._is_ring:
            return costs.score(stages)
        hosts = [costs.hosts[stage.host] for stage in stages]
        path = [host for host in (self._before, *hosts, self._after) if host]
        seconds = sum(map(costs.hop, path, path[1:]))
        seconds += sum(
            costs.compute(h, s.layers.start, s.layers.end) for h, s in zip(hosts, stages, strict=True)
        )
        return (seconds + STEP_SECONDS) * crowding(len(stages))

    def _room(self, host: Host) -> int:
        first, stop = self._layers.start, self._layers.stop
        samples = {first, min(max(first, 1), stop - 1), self._smallest}
        return max(min(self._costs.reach(host, start), stop) - start for start in samples)

    def _by_merit(self, hops: list[float]) -> list[int]:
        """The hosts, by how good a ring of such hops and such hosts would be."""

        def merit(number: int) -> float:
            stages = len(self._layers) / self._rooms[number]
            return (hops[number] * stages + self._layer_seconds[number] * len(self._layers)) * crowding(
                stages
            )

        return sorted(range(len(self._hosts)), key=merit)

    def _starts(self) -> Iterator[_Path]:
        costs, first = self._costs, self._layers.start
        for number, host in enumerate(self._hosts):
            fixed = costs.compute(host, first, first) + (costs.hop(self._before, host) if self._before else 0)
            if path := self._join(_Path(0, (), 0, first, 0, 0), number, fixed):
                yield path

    def _extend(self, path: _Path) -> Iterator[_Path]:
        last, complete = path.order[-1], path.end == self._layers.stop
        if len(path.order) == len(self._layers):
            return
        near = islice((number for number in self._onward[last] if not path.used >> number & 1), _BRANCHES)
        roomy = islice((number for number in self._roomiest if not path.used >> number & 1), 1)
        for number in {*near, *roomy}:
            longer = self._join(path, number, self._hops[last][number])
            if longer and not (complete and longer.promise >= path.promise):
                yield longer

    def _join(self, path: _Path, number: int, fixed: float) -> _Path | None:
        first, stop = self._layers.start, self._layers.stop
        end = min(self._costs.reach(self._hosts[number], path.end), stop)
        if end == path.end < stop:
            return None
        order, fixed = (*path.order, number), path.fixed + fixed
        computing = path.computing + (end - path.end) * self._layer_seconds[number]
        closing = STEP_SECONDS + (self._hops[number][order[0]] if self._is_ring else self._out[number])
        if end == stop:
            promise = (fixed + closing + self._shared(order)) * crowding(len(order))
            if self._exact and promise < _DOUBT * self._best:
                stages = divide(self._costs, [self._hosts[each] for each in order], self._layers)
                promise = self.score(stages) if stages else math.inf
            self._best = min(self._best, promise)
        else:
            scale = (stop - first) / (end - first)
            promise = (fixed + closing + computing) * scale * crowding(len(order) * scale)
        return _Path(promise, order, path.used | 1 << number, end, fixed, computing)

    def _shared(self, order: tuple[int, ...]) -> float:
        """Seconds in the layers, if each host takes one and the quickest take the rest."""
        first, seconds = self._layers.start, self._layer_seconds
        total, left = sum(seconds[number] for number in order), len(self._layers) - len(order)
        for number in sorted(order, key=seconds.__getitem__):
            room = self._rooms[number]
            if number == order[0]:
                room = self._costs.reach(self._hosts[number], first) - first
            taken = min(room - 1, left)
            total, left = total + taken * seconds[number], left - taken
        return total + left * max(seconds[number] for number in order)
