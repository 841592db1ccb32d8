"""Making a ring from the stages that are already loaded, with as little new loading as will do."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from gpupool.planning.costs import Costs
from gpupool.planning.division import covers, pack
from gpupool.planning.pool import Host, Stage
from gpupool.planning.search import cover
from gpupool.protocol.rings import BlockRange

_SLOWER = 1.2  # a token may take this much longer, for a repair that downloads less


def find_gaps(ranges: Iterable[BlockRange], layers: int) -> tuple[BlockRange, ...]:
    """The layers that none of the ranges holds."""
    gaps, reached = [], 0
    for held in (*sorted(ranges), BlockRange(layers, layers)):
        if reached < (start := min(held.start, layers)):
            gaps.append(BlockRange(reached, start))
        reached = max(reached, held.end)
    return tuple(gaps)


def chain(costs: Costs, stages: Sequence[Stage]) -> list[Stage]:
    """Those that hold the most layers without overlapping. Among equals, those that are listed first."""
    best: list[tuple[int, int, list[Stage]]] = [(0, 0, [])]  # up to each layer: those lacking, and seniority
    for end in range(1, costs.model.layers + 1):
        lacking, rank, chosen = best[-1]
        options = [(lacking + 1, rank, chosen)]
        for index, stage in enumerate(stages):
            lacking, rank, chosen = best[min(stage.layers.start, end - 1)]
            if stage.layers.end == end and all(stage.host != each.host for each in chosen):
                options.append((lacking, max(rank, index), [*chosen, stage]))
        best.append(min(options, key=lambda option: option[:2]))
    return best[-1][2]


def gaps_between(costs: Costs, stages: Iterable[Stage]) -> list[range]:
    gaps = find_gaps((stage.layers for stage in stages), costs.model.layers)
    return [range(gap.start, gap.end) for gap in gaps]


def mend(costs: Costs, kept: Sequence[Stage], hosts: Sequence[Host]) -> list[Stage] | None:
    """Fill the gaps from `hosts`. Where those are too small, kept stages take other layers too."""
    movable = [stage for stage in kept if costs.hosts[stage.host].pinned is None]

    def without(moved: Sequence[Stage]) -> tuple[list[Stage], list[Host]]:
        staying = [stage for stage in kept if stage not in moved]
        busy = {stage.host for stage in staying}
        return staying, [host for host in hosts if host.id not in busy]

    if not (_fill(costs, *without([]), quick=True) or _fill(costs, *without(movable), quick=True)):
        return None
    for moved in sorted(_selections(movable), key=lambda stages: sum(stage.bytes for stage in stages)):
        if packed := _fill(costs, *without(moved), quick=True):
            return _spare_downloads(costs, _fill(costs, *without(moved), quick=False) or packed, kept)
    return None


def _spare_downloads(costs: Costs, stages: list[Stage], kept: Sequence[Stage]) -> list[Stage]:
    """Let hosts trade their new ranges, where more of the layers are then on their disks already."""
    had, limit = {stage.host: stage.layers for stage in kept}, costs.seconds(stages) * _SLOWER

    def on_disk(stage: Stage) -> int:
        old, new = had.get(stage.host, BlockRange(0, 0)), stage.layers
        return max(min(old.end, new.end) - max(old.start, new.start), 0)

    for one, other in combinations([index for index, stage in enumerate(stages) if stage not in kept], 2):
        traded = list(stages)
        for giver, taker in ((one, other), (other, one)):
            layers = stages[giver].layers
            traded[giver] = costs.stage(costs.hosts[stages[taker].host], layers.start, layers.end)
        fits = all(traded[index].bytes <= costs.hosts[traded[index].host].free for index in (one, other))
        if fits and sum(map(on_disk, traded)) > sum(map(on_disk, stages)) and costs.seconds(traded) <= limit:
            stages = traded
    return stages


def _selections(stages: list[Stage]) -> Iterator[Sequence[Stage]]:
    """Any two or fewer, and each longer run."""
    for count in range(3):
        yield from combinations(stages, count)
    for start, end in combinations(range(len(stages) + 1), 2):
        if end - start > 2:
            yield stages[start:end]


def _fill(costs: Costs, kept: list[Stage], spare: list[Host], *, quick: bool) -> list[Stage] | None:
    """The largest gap chooses first. A quick filling only fits, and leaves more for the other gaps."""
    stages = list(kept)
    for gap in sorted(gaps_between(costs, kept), key=lambda each: -costs.model.need(each)):
        if quick:
            added = pack(costs, spare, gap)
        else:
            ending = {stage.layers.end % costs.model.layers: costs.hosts[stage.host] for stage in stages}
            starting = {stage.layers.start: costs.hosts[stage.host] for stage in stages}
            neighbours = ending.get(gap.start), starting.get(gap.stop % costs.model.layers)
            added = cover(costs, spare, gap, *neighbours) or []
        if not covers(added, gap):
            return None
        stages += added
        taken = {stage.host for stage in added}
        spare = [host for host in spare if host.id not in taken]
    return sorted(stages, key=lambda stage: stage.layers)
