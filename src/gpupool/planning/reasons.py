"""Why a plan is as it is, in words."""

from collections.abc import Sequence

from gpupool.hub.selection import spell_bytes
from gpupool.planning.costs import Costs
from gpupool.planning.division import pack
from gpupool.planning.pool import Host, Stage
from gpupool.protocol.rings import BlockRange


def missing_bytes(costs: Costs, hosts: Sequence[Host], gaps: Sequence[BlockRange]) -> int:
    """What one more machine, of the kind that the pool has, would need. With gaps, one for each."""
    model = costs.model
    on_card = bool(hosts) and all(host.on_card for host in hosts)
    if model.whole_only:
        return min((model.need(None, host.on_card) - host.free for host in hosts), default=model.need())
    missing = 0
    for gap in gaps or [BlockRange(0, model.layers)]:
        stages = pack(costs, hosts, range(gap.start, gap.end))
        reached = stages[-1].layers.end if stages else gap.start
        options = [model.need(range(reached, gap.end), on_card) if reached < gap.end else 0]
        if gap.start == 0:  # the new machine could be the head
            start = next(start for start in range(1, gap.end + 1) if _fits(costs, hosts, start, gap.end))
            options.append(model.need(range(start), on_card))
        missing += min(options)
        hosts = [host for host in hosts if all(host.id != stage.host for stage in stages)]
    return missing


def why_no_plan(costs: Costs, any_willing: bool, gaps: Sequence[BlockRange], missing: int) -> str:
    if gaps:
        return f"no worker holds layers {', '.join(map(_spell, gaps))}, which need {_size(missing)} more"
    if not any_willing:
        return f"no worker can take it now. It needs {_size(costs.model.need())}"
    if costs.model.whole_only:
        return f"the roomiest worker lacks {_size(missing)}, and {costs.model.whole_only}"
    return f"the pool lacks {_size(missing)} of memory"


def why_passed_over(costs: Costs, ring: Sequence[Stage], others: Sequence[Stage]) -> dict[str, str]:
    used = {stage.host for stage in (*ring, *others)}
    return {host.id: _why_not(costs, host, ring) for host in costs.hosts.values() if host.id not in used}


def _why_not(costs: Costs, host: Host, ring: Sequence[Stage]) -> str:
    model, free = costs.model, _size(max(host.free, 0))
    if host.refusal is not None:
        return host.refusal
    if host.pinned is not None:
        why = "the plan does not need them"
        if model.whole_only or host.pinned.end > model.layers:
            why = model.whole_only or f"the model has {model.layers}"
        return f"it is pinned to layers {_spell(host.pinned)}, and {why}"
    if (len(ring) == 1 or model.whole_only) and (whole := model.need(None, host.on_card)) > host.free:
        return f"it has {free} free, and the whole model needs {_size(whole)}"
    if (layer := costs.need(host, model.layers - 1, model.layers)) > host.free:
        return f"it has {free} free, and one layer needs {_size(layer)}"
    if not ring:
        return (
            f"it has {free} free, which holds {max(costs.reach(host, 1) - 1, 1)} of the {model.layers} layers"
        )
    if host.guest and not any(costs.hosts[stage.host].guest for stage in ring):
        return "it is a guest, which only some keys may use"
    now = costs.seconds(ring)
    swaps = [
        costs.seconds([*ring[:index], Stage(host.id, stage.layers), *ring[index + 1 :]])
        for index, stage in sorted(enumerate(ring), key=lambda each: each[1].bytes)[:3]
        if costs.reach(host, stage.layers.start) >= stage.layers.end
    ]
    if not swaps:
        return f"it has {free} free, and using it would take one more stage"
    if min(swaps) > now * 1.05:
        speeds = f"{1 / min(swaps):.3g} tokens a second with it, and {1 / now:.3g} without"
        return f"it is slower or further away: {speeds}"
    return "it is not needed, and would not be clearly quicker"


def _fits(costs: Costs, hosts: Sequence[Host], start: int, end: int) -> bool:
    return start == end or any(stage.layers.end == end for stage in pack(costs, hosts, range(start, end)))


def _spell(layers: BlockRange) -> str:
    return f"{layers.start}:{layers.end}"


def _size(count: int) -> str:
    return spell_bytes(count) if count >= 2**20 else f"{count / 2**10:.0f} KB"
