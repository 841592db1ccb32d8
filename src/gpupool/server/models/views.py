"""The catalogue: what dispatchers and the admin are told of each model and ring. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpupool.planning import find_gaps
from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.pool_models import MemberView, ModelState, ModelView, PartView, PassedOver, RingView
from gpupool.protocol.rings import BlockRange
from gpupool.server.bus import Catalogue, Presence
from gpupool.server.models import rings
from gpupool.server.models.bars import in_force
from gpupool.server.models.candidates import resting
from gpupool.server.models.layouts import Arrangement, Layout, report_of
from gpupool.server.models.plans import passed_over, why_not
from gpupool.server.models.room import Holding
from gpupool.server.models.state import Formed, Memory, Snapshot

_Pin = tuple[Presence, ModelStatus, BlockRange]


def catalogue(arrangement: Arrangement, snapshot: Snapshot, memory: Memory, now: float) -> Catalogue:
    by_head: dict[str, list[RingView]] = defaultdict(list)
    for formed in memory.rings:
        by_head[formed.models[0].casefold()].append(_ring(formed, snapshot.workers))
    added = [
        _added(arrangement, each, by_head[name], snapshot, now) for name, each in arrangement.layouts.items()
    ]
    reasons = {key: bar.reason for key, bar in in_force(memory.bars, now).items()}
    pinned = [
        _pinned(pins, by_head[name], reasons)
        for name, pins in _pins(snapshot.workers).items()
        if name not in arrangement.layouts
    ]
    return Catalogue((*added, *pinned))


def _ring(formed: Formed, workers: Mapping[str, Presence]) -> RingView:
    chain = rings.members(formed, workers)
    assert chain
    members = []
    for before, each in zip([chain[-1], *chain[:-1]], chain, strict=True):
        worker, peers = each.worker, before.worker.status.reaches.peers
        reached = worker.status.peer is not None and peers.get(worker.worker, True) is not None
        relayed = not reached and worker is not before.worker
        labels = worker.worker, worker.status.name, worker.status.region
        members.append(MemberView(*labels, worker.guest, each.part.layers, relayed))
    infos = [each.status.info for each in chain if each.status.info]
    context = min(infos[0].context, *(each.part.tokens for each in chain))
    seats = [each.worker.status.lending.seats for each in chain]
    batch = min(*(info.max_batch for info in infos), *filter(None, seats))
    return RingView(formed.ring.epoch, rings.is_closed(formed, chain[0]), tuple(members), context, batch)


def _part(
    worker: Presence, report: ModelStatus | None, layers: BlockRange | None, size: int | None, stand_in: bool
) -> PartView:
    where = worker.worker, worker.status.name, layers, size, stand_in
    if report is None:
        return PartView(*where)
    return PartView(*where, "downloading" if report.download else report.state, report.download)


def _added(
    arrangement: Arrangement, layout: Layout, ring_views: list[RingView], snapshot: Snapshot, now: float
) -> ModelView:
    model, candidates = layout.model, layout.candidates
    in_rings = {(member.worker_id, member.layers) for ring in ring_views for member in ring.members}

    def view(holding: Holding) -> PartView:
        worker, serving = snapshot.workers[holding.worker], (holding.worker, holding.layers) in in_rings
        spare = bool(layout.chain and holding.layers) and not (
            serving if in_rings else holding in layout.chain
        )
        size = None if holding in candidates.pinned else holding.bytes
        return _part(worker, report_of(worker, model, holding), holding.layers, size, spare)

    split = dict.fromkeys((*layout.chain, *layout.extras, *candidates.pinned))
    parts, copies = [*map(view, split)], [*map(view, arrangement.copies_now(layout))]
    serving = [each for each in parts if not each.stand_in]
    returning = snapshot.young(now) and model.added_at < snapshot.started_at
    state: ModelState = "idle"
    problem = None
    if any(ring.closed for ring in ring_views) or any(each.state == "ready" for each in copies):
        state = "ready"
    elif not layout.runs:
        state = "loading" if layout.undecided or returning else "unavailable"
        problem = "Some of its workers have left." if layout.undecided else why_not(arrangement, layout)
    elif any(each.download for each in serving) or (copies and all(each.download for each in copies)):
        state = "downloading"
    elif layout.awake:
        state = "loading"
        problem = _mismatch(_pins(snapshot.workers, assigned=True).get(model.name, []))

    ways = [[each] for each in layout.copies] + ([list(layout.chain)] if layout.chain else [])
    regions = [{snapshot.workers[each.worker].status.region for each in way} for way in ways]
    held = [each.layers for each in parts if each.layers]
    return ModelView(
        model=model.model,
        alias=model.alias,
        type=model.outline.kind,
        state=state,
        problem=problem,
        added_at=model.added_at,
        revision=model.outline.revision,
        quantization=model.quantization,
        context=model.footprint.context,
        keep_loaded=model.keep_loaded,
        draft=model.draft.model if model.draft else None,
        download_bytes=model.outline.download_bytes,
        layers=model.outline.layers,
        parts=(*parts, *copies),
        rings=tuple(ring_views),
        gaps=find_gaps(held, model.outline.layers) if held and not layout.runs else (),
        passed_over=passed_over(arrangement, layout),
        needs_guests=bool(ways) and all(any(map(candidates.is_guest, way)) for way in ways),
        regions=tuple(sorted({region for each in regions if len(each) == 1 for region in each})),
    )


def _pins(workers: Mapping[str, Presence], *, assigned: bool = False) -> dict[str, list[_Pin]]:
    """Pinned parts, by casefolded model. One with a head's weights counts under that head's name."""
    pins = [
        (worker, status, status.layers)
        for worker in workers.values()
        for status in worker.status.models
        if status.layers and (assigned or not status.assigned) and not (status.info and not status.info.part)
    ]
    heads = {weights: pin[1].model for pin in pins[::-1] if pin[2].start == 0 and (weights := _weights(pin))}
    found: dict[str, list[_Pin]] = defaultdict(list)
    for pin in sorted(pins, key=lambda each: (each[2], each[0].guest)):
        name = pin[1].model if pin[2].start == 0 else heads.get(_weights(pin) or "", pin[1].model)
        found[name.casefold()].append(pin)
    return found


def _weights(pin: _Pin) -> str | None:
    info = pin[1].info
    return info.part.weights if info and info.part else None


def _pinned(
    pins: list[_Pin], ring_views: list[RingView], reasons: Mapping[tuple[str, str], str]
) -> ModelView:
    first = pins[0][1]
    total = next((status.info.part.of for _, status, _ in pins if status.info and status.info.part), 0)
    refused = [(pin, reason) for pin in pins if (reason := _refusal(pin, reasons))]
    sound = [pin for pin in pins if not _refusal(pin, reasons)]
    ranges = [layers for _, _, layers in sound]
    end = total or max(layers.end for _, _, layers in pins)
    gaps = find_gaps(ranges, end)
    in_rings = {(member.worker_id, member.layers) for ring in ring_views for member in ring.members}

    state: ModelState = "idle"
    problem = None
    if ring_views:
        state = "ready" if any(ring.closed for ring in ring_views) else "loading"
    elif gaps:
        missing = ", ".join(f"{gap.start}:{gap.end}" for gap in gaps)
        causes = "".join(f" {pin[0].status.name}: {reason}." for pin, reason in refused[:3])
        state, problem = "unavailable", f"No worker holds layers {missing}.{causes}"
    elif not _meet(ranges, end):
        state, problem = "unavailable", "Its pinned ranges overlap. Each must begin where another ends."
    elif problem := _mismatch(sound):
        state = "unavailable"
    elif any(status.state == "loading" for _, status, _ in sound):
        state = "loading"
    labels = {worker.status.region for worker, _, _ in sound}
    return ModelView(
        model=first.model,
        alias=first.alias,
        type=first.type,
        state=state,
        problem=problem,
        context=max((ring.context for ring in ring_views), default=0),
        layers=total,
        parts=tuple(
            _part(worker, status, layers, None, bool(in_rings) and (worker.worker, layers) not in in_rings)
            for worker, status, layers in pins
        ),
        rings=tuple(ring_views),
        gaps=gaps,
        passed_over=tuple(PassedOver(pin[0].worker, pin[0].status.name, reason) for pin, reason in refused),
        needs_guests=not _meet([layers for worker, _, layers in sound if not worker.guest], end),
        regions=tuple(each for each in sorted(labels) if _meet([*_within(sound, each)], end)),
    )


def _within(pins: Sequence[_Pin], region: str) -> Iterator[BlockRange]:
    return (layers for worker, _, layers in pins if worker.status.region == region)


def _refusal(pin: _Pin, reasons: Mapping[tuple[str, str], str]) -> str | None:
    worker, status, _ = pin
    if status.state == "failed":
        return f"it failed to load the model: {status.problem!s:.1000}".rstrip(".")
    return resting(worker) or reasons.get((worker.worker, status.model.casefold()))


def _meet(ranges: Sequence[BlockRange], end: int) -> bool:
    """Whether some of them lead from the first layer to `end`, each beginning where the last one ended."""
    reached = {0}
    for layers in sorted(ranges):
        if layers.start in reached:
            reached.add(layers.end)
    return end in reached


def _mismatch(pins: Sequence[_Pin]) -> str | None:
    """Names a part whose weights keep it out of the head's ring, if no other could take its place."""
    if not pins or not (ours := _weights(pins[0])):
        return None
    odd = [pin for pin in pins if _weights(pin) not in (None, ours)]
    if not odd or _meet([pin[2] for pin in pins if pin not in odd], max(pin[2].end for pin in pins)):
        return None
    worker, _, layers = odd[0]
    return (
        f"{worker.status.name} holds layers {layers.start}:{layers.end} of another revision, dtype or "
        f"quantisation than {pins[0][0].status.name}. Give them the same settings."
    )
