"""The plan for one model: its stages, their stand-ins, and the reasons."""

from collections.abc import Sequence

from msgspec import Struct

from gpupool.modelspec.footprint import Footprint
from gpupool.planning.costs import Costs
from gpupool.planning.forecast import Forecast, forecast
from gpupool.planning.pool import Host, Links, Stage
from gpupool.planning.reasons import missing_bytes, why_no_plan, why_passed_over
from gpupool.planning.repair import chain, find_gaps, gaps_between, mend
from gpupool.planning.search import cover
from gpupool.protocol.rings import BlockRange

CLEAR_GAIN = 0.7  # a running model moves only to where its score is below this share of what it has


class Plan(Struct, frozen=True):
    stages: tuple[Stage, ...] = ()  # in layer order. None if the model cannot run
    stand_ins: tuple[Stage, ...] = ()
    forecast: Forecast | None = None
    passed_over: dict[str, str] = {}  # why, by the host's id
    gaps: tuple[BlockRange, ...] = ()  # between pinned ranges, where no other host can fill them
    missing_bytes: int = 0  # what one more worker would have to lend
    problem: str | None = None  # why it cannot run


def place(
    model: Footprint,
    hosts: Sequence[Host],
    links: Links | None = None,
    held: Sequence[Stage] = (),
    improve: bool = True,
) -> Plan:
    """`held` is what hosts have been given already: the ring first, and then its stand-ins.

    That is kept or repaired. Only with `improve` may it be given up for a clearly better placement.
    """
    costs = Costs(model, hosts, links or {})
    willing = [host for host in hosts if host.refusal is None]
    free = [host for host in willing if host.pinned is None]
    pinned = [
        costs.stage(host, pin.start, pin.end)
        for host in willing
        if (pin := host.pinned) and _is_range(model, pin)
    ]
    loaded = [*dict.fromkeys([*_still_held(costs, held), *pinned])]
    stages = _choose(costs, free, loaded, pinned, improve)
    if stages is None:
        gaps = find_gaps((stage.layers for stage in chain(costs, pinned)), model.layers) if pinned else ()
        missing = missing_bytes(costs, free, gaps)
        return Plan(
            passed_over=why_passed_over(costs, (), pinned),
            gaps=gaps,
            missing_bytes=missing,
            problem=why_no_plan(costs, bool(willing), gaps, missing),
        )
    stand_ins = _stand_ins(costs, stages, free, loaded) if len(stages) > 1 else []
    return Plan(
        tuple(stages),
        tuple(stand_ins),
        forecast(model, stages, hosts, links),
        why_passed_over(costs, stages, stand_ins),
    )


def _choose(
    costs: Costs, free: list[Host], loaded: list[Stage], pinned: list[Stage], improve: bool
) -> list[Stage] | None:
    kept: list[Stage] | None = chain(costs, loaded)
    if kept and gaps_between(costs, kept):
        kept = _repaired(costs, free, loaded)
    if kept and not improve and any(stage not in pinned for stage in loaded):
        return kept
    fresh = _afresh(costs, free)
    if not kept or not fresh:
        return kept or fresh
    if all(stage in pinned for stage in kept):  # but guests' pins may not shut most keys out of the model
        return fresh if _has_guest(costs, kept) and not _has_guest(costs, fresh) else kept
    if any(stage in pinned for stage in kept):  # its owner's wish counts for more than speed
        return fresh if _standing(costs, fresh) < _standing(costs, kept) else kept
    gain = _standing(costs, fresh), costs.score(fresh) / CLEAR_GAIN
    return fresh if gain < (_standing(costs, kept), costs.score(kept)) else kept


def _repaired(costs: Costs, free: list[Host], loaded: list[Stage]) -> list[Stage] | None:
    for guests in (False, True):
        kept = chain(costs, [stage for stage in loaded if guests or not costs.hosts[stage.host].guest])
        if kept and (stages := mend(costs, kept, [host for host in free if guests or not host.guest])):
            return stages
    return None


def _afresh(costs: Costs, free: list[Host]) -> list[Stage] | None:
    layers, trusted = costs.model.layers, [host for host in free if not host.guest]

    def whole(hosts: list[Host], spilling: bool) -> list[Stage] | None:
        able = [host for host in hosts if costs.need(host, 0, layers) <= host.free + host.spill * spilling]
        return min(([costs.stage(host, 0, layers)] for host in able), key=costs.seconds, default=None)

    for hosts in (trusted, free)[: 1 + (trusted != free)]:
        if stages := whole(hosts, spilling=False):
            return stages
        if not costs.model.whole_only and (stages := cover(costs, hosts, range(layers))):
            return stages
    return whole(trusted, spilling=True) or whole(free, spilling=True)


def _standing(costs: Costs, stages: list[Stage]) -> tuple[bool, bool, bool]:
    """What counts before speed. Less is better. A ring with a guest in it serves only some keys."""
    return len(stages) == 1 and costs.spilled(stages[0]) > 0, _has_guest(costs, stages), len(stages) > 1


def _has_guest(costs: Costs, stages: list[Stage]) -> bool:
    return any(costs.hosts[stage.host].guest for stage in stages)


def _is_range(model: Footprint, layers: BlockRange) -> bool:
    whole = BlockRange(0, model.layers)
    return layers == whole if model.whole_only else 0 <= layers.start < layers.end <= model.layers


def _still_held(costs: Costs, held: Sequence[Stage]) -> list[Stage]:
    stages = []
    for stage in held:
        host, layers = costs.hosts.get(stage.host), stage.layers
        if host and host.refusal is None and _is_range(costs.model, layers):
            sized = costs.stage(host, layers.start, layers.end)
            room = host.free + host.spill * (layers == BlockRange(0, costs.model.layers))
            if layers == host.pinned or (host.pinned is None and sized.bytes <= room):
                stages.append(sized)
    return stages


def _stand_ins(costs: Costs, stages: list[Stage], free: list[Host], loaded: list[Stage]) -> list[Stage]:
    """One for each stage, as far as spare hosts can hold one. None brings a guest into a ring without."""
    ring = [costs.hosts[stage.host] for stage in stages]
    guests, busy = any(host.guest for host in ring), {host.id for host in ring}
    chosen: dict[int, Stage] = {}

    def choose(index: int, offers: list[Stage]) -> None:
        def seconds(offer: Stage) -> float:
            host, hops = costs.hosts[offer.host], (ring[index - 1], ring[(index + 1) % len(ring)])
            computing = costs.compute(host, offer.layers.start, offer.layers.end)
            return costs.hop(hops[0], host) + computing + costs.hop(host, hops[1])

        def suits(host: Host) -> bool:
            apart = host.worker is None or host.worker != ring[index].worker
            return apart and host.id not in busy and (guests or not host.guest)

        suited = [offer for offer in offers if suits(costs.hosts[offer.host])]
        if suited and index not in chosen:
            chosen[index] = min(suited, key=seconds)
            busy.add(chosen[index].host)

    for index, stage in enumerate(stages):
        choose(index, [each for each in loaded if each.layers == stage.layers])
    for index, stage in sorted(enumerate(stages), key=lambda each: -each[1].bytes):
        start, end = stage.layers.start, stage.layers.end
        choose(index, [costs.stage(host, start, end) for host in free if costs.reach(host, start) >= end])
    return [chosen[index] for index in sorted(chosen)]
