"""A layout in words and figures: who is passed over and why, the speed to expect, and what else would fit."""

from gpupool.planning import what_would_fit
from gpupool.protocol.pool_models import Alternative, PartView, PassedOver, PlanView
from gpupool.server.models.candidates import whose
from gpupool.server.models.layouts import Arrangement, Layout
from gpupool.server.models.room import Holding

_REASONS_QUOTED = 3


def passed_over(arrangement: Arrangement, layout: Layout) -> tuple[PassedOver, ...]:
    candidates = layout.candidates
    used = {each.worker for each in (*layout.chain, *layout.extras, *layout.copies)}
    planned = {whose(host)[0]: why for host, why in layout.plan.passed_over.items()} if layout.plan else {}
    reasons = dict(candidates.refusals)
    for worker in candidates.usable:
        if worker not in used:
            reasons[worker] = planned.get(worker) or candidates.too_small(worker, arrangement.lasting)
    return tuple(PassedOver(each, candidates.workers[each].status.name, why) for each, why in reasons.items())


def why_not(arrangement: Arrangement, layout: Layout) -> str:
    """For a model that cannot run."""
    candidates = layout.candidates
    if not candidates.workers:
        return "No worker is linked to the pool."
    others = [each for each in passed_over(arrangement, layout) if each.worker_id in candidates.refusals]
    causes = "".join(f" {each.worker}: {each.reason}." for each in others[:_REASONS_QUOTED])
    if layout.plan and layout.plan.problem and (candidates.usable or candidates.pinned):
        problem = layout.plan.problem.rstrip(".")
        return f"{problem[:1].upper()}{problem[1:]}.{causes}"
    return f"No worker can take it.{causes}"


def plan_view(arrangement: Arrangement, layout: Layout) -> PlanView:
    model, candidates = layout.model, layout.candidates

    def part(holding: Holding) -> PartView:
        size = None if holding in candidates.pinned else holding.bytes
        name = candidates.workers[holding.worker].status.name
        return PartView(holding.worker, name, holding.layers, size, holding in layout.extras)

    best = layout.chain or sorted(layout.copies, key=candidates.is_guest)[:1]
    forecast = candidates.forecast(best) if best and model.generates_text else None
    hosts = candidates.hosts(arrangement.lasting)
    options = [] if layout.runs else what_would_fit(model.outline, hosts, model.quantization, model.context)
    on_card = any(host.on_card for host in hosts)
    return PlanView(
        model=model.model,
        alias=model.alias,
        type=model.outline.kind,
        revision=model.outline.revision,
        quantization=model.quantization,
        context=model.footprint.context,
        layers=model.outline.layers,
        download_bytes=model.outline.download_bytes,
        memory_bytes=model.footprint.need(on_card=on_card),
        fits=layout.runs,
        parts=tuple(map(part, (*layout.chain, *layout.extras, *layout.copies))) if layout.runs else (),
        passed_over=passed_over(arrangement, layout),
        tokens_per_second=forecast.tokens_per_second if forecast else None,
        prompt_tokens=forecast.prompt_tokens if forecast else None,
        prompt_seconds=forecast.prompt_seconds if forecast else None,
        relayed_hops=sum(forecast.relayed) if forecast else 0,
        missing_bytes=layout.plan.missing_bytes if layout.plan and not layout.runs else 0,
        problem=None if layout.runs else why_not(arrangement, layout),
        alternatives=tuple(Alternative(each.quantization, each.context) for each in options),
    )
