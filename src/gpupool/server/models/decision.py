"""The reconciler's decision: a pure function of a snapshot, its memory and the clock."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from gpupool.protocol.assignments import Assignment
from gpupool.protocol.frames import Assign, Load, Unload
from gpupool.protocol.pool_models import PlanView
from gpupool.protocol.rings import BlockRange, Ring
from gpupool.server.bus import Catalogue, Presence
from gpupool.server.models import bars, rings, turns, views
from gpupool.server.models.entry import PoolModel
from gpupool.server.models.layouts import Arrangement, assigned_to
from gpupool.server.models.plans import plan_view
from gpupool.server.models.state import Formed, Memory, Snapshot, Use, Wake

_Assignments = Mapping[str, Sequence[Assignment]]  # by worker id


class Decision(NamedTuple):
    memory: Memory  # its `sent` is what each link is to be assigned
    catalogue: Catalogue
    nudges: list[tuple[str, Load | Unload]]  # each with its link. They are safe to repeat


def decide(snapshot: Snapshot, memory: Memory, now: float) -> Decision:
    memory = _take_note(snapshot, memory, now)
    arrangement = Arrangement(snapshot, memory, now)
    assignments = _assignments(arrangement, snapshot, memory, now)
    formed, epoch = rings.form(_ring_parts(assignments, snapshot, memory, now), snapshot, memory, now)
    memory = replace(memory, rings=formed, seated=_seated(formed, snapshot, memory), epoch=epoch)
    catalogue = views.catalogue(arrangement, snapshot, memory, now)

    awake = {}
    for view in catalogue.models:
        if (layout := arrangement.layouts.get(view.model.casefold())) and layout.awake:
            wake = memory.awake.get(layout.model.name, Wake(now, now))
            awake[layout.model.name] = wake._replace(turn_from=now) if view.state == "loading" else wake
    places = _places(formed)
    sent = {
        worker.link: _assign(assignments[worker.worker], places[worker.worker], not snapshot.models)
        for worker in snapshot.workers.values()
    }
    memory = replace(memory, sent=sent, awake=awake)
    return Decision(memory, catalogue, list(_nudges(snapshot, memory, catalogue, now)))


def preview(model: PoolModel, snapshot: Snapshot, memory: Memory, now: float) -> PlanView:
    """Where the model would go, were it added now."""
    others = tuple(each for each in snapshot.models if each.name != model.name)
    uses = {**snapshot.uses, model.name: Use(now, now)}
    snapshot = replace(snapshot, models=(*others, model), uses=uses, started_at=0.0)
    arrangement = Arrangement(snapshot, _take_note(snapshot, memory, now), now)
    return plan_view(arrangement, arrangement.layouts[model.name])


def _take_note(snapshot: Snapshot, memory: Memory, now: float) -> Memory:
    """Of new faults, of who lends, and of what was loaded before the server restarted."""
    workers = snapshot.workers.values()
    roster = frozenset(each.link for each in workers if each.status.lending.state == "online")
    awake = dict(memory.awake)
    if snapshot.young(now):
        for worker in workers:
            for each in () if worker.link in memory.sent else assigned_to(worker, memory):
                if each.loaded:
                    awake.setdefault(each.model.casefold(), Wake(now, now))
    roster_at = memory.roster_at if roster == memory.roster else now
    return replace(
        memory, bars=bars.review(snapshot, memory, now), awake=awake, roster=roster, roster_at=roster_at
    )


def _assignments(arrangement: Arrangement, snapshot: Snapshot, memory: Memory, now: float) -> _Assignments:
    found: dict[str, list[Assignment]] = defaultdict(list)
    barred = bars.in_force(memory.bars, now)
    for layout in arrangement.layouts.values():
        model, candidates = layout.model, layout.candidates
        for part in (*layout.chain, *layout.extras):
            if part not in candidates.pinned:
                found[part.worker].append(model.assignment(part.layers, part.card, part.bytes, layout.awake))
        for copy in arrangement.copies_now(layout):
            first = layout.first_copy
            if model.keep_loaded and first and first.worker == copy.worker and not first.spills:
                found[copy.worker].append(model.assignment(None, first.card, first.bytes, True))
            else:
                size, loaded = None if copy.spills else copy.bytes, model.keep_loaded and copy == first
                found[copy.worker].append(model.assignment(None, None, size, loaded))
        for worker_id in candidates.refusals:  # one that is only resting keeps its files and its place
            worker, bar = snapshot.workers[worker_id], barred.get((worker_id, model.name))
            if bar.keeps_layers if bar else _is_resting(worker):
                found[worker_id] += [
                    model.assignment(each.layers, each.card, each.bytes, each.loaded and layout.awake)
                    for each in assigned_to(worker, memory)
                    if model.is_in(each)
                ]
    return found


def _is_resting(worker: Presence) -> bool:
    return worker.status.lending.state != "online" or worker.status.capacity is None


def _ring_parts(
    assignments: _Assignments, snapshot: Snapshot, memory: Memory, now: float
) -> list[rings.Loaded]:
    """The loaded parts that are to stay so."""
    barred, parts = bars.in_force(memory.bars, now), []
    for worker in snapshot.workers.values():
        staying = [
            msgspec.structs.replace(each, alias=None) for each in assignments[worker.worker] if each.loaded
        ]
        for each in rings.loaded_parts(worker) if worker.status.lending.state == "online" else ():
            assigned = each.status.assigned
            stays = not assigned or msgspec.structs.replace(assigned, alias=None, ring=None) in staying
            if stays and (worker.worker, each.status.model.casefold()) not in barred:
                parts.append(each)
    return parts


def _seated(formed: Sequence[Formed], snapshot: Snapshot, memory: Memory) -> frozenset[tuple[str, str]]:
    """It outlasts a ring, so that a repair which had to wait still knows the survivors from the stand-ins."""
    now = {(member.worker, each.models[0].casefold()) for each in formed for member in each.ring.members}
    ringless = {model.name for model in snapshot.models} - {name for _, name in now}
    earlier = {(worker, name) for worker, name in memory.seated if name in ringless}
    return frozenset(each for each in now | earlier if each[0] in snapshot.workers)


def _places(formed: Sequence[Formed]) -> Mapping[str, dict[tuple[str, BlockRange | None], Ring]]:
    """By worker id, the ring of each of its models and ranges."""
    places: dict[str, dict[tuple[str, BlockRange | None], Ring]] = defaultdict(dict)
    for each in formed:
        for member, model in zip(each.ring.members, each.models, strict=True):
            places[member.worker][model, member.part.layers] = each.ring
    return places


def _assign(
    wanted: Sequence[Assignment], places: Mapping[tuple[str, BlockRange | None], Ring], empty_pool: bool
) -> Assign:
    pinned = dict(places)
    models = [
        msgspec.structs.replace(each, ring=pinned.pop((each.model, each.layers), None)) for each in wanted
    ]
    models += [Assignment(model, layers=layers, ring=ring) for (model, layers), ring in pinned.items()]
    digest = hashlib.sha256(msgspec.msgpack.encode((models, empty_pool))).hexdigest()[:32]
    return Assign(digest, tuple(models), empty_pool)


def _nudges(
    snapshot: Snapshot, memory: Memory, catalogue: Catalogue, now: float
) -> Iterator[tuple[str, Load | Unload]]:
    """Loads for pinned parts that a task waits for, and unloads for what should no longer be in memory."""
    models = {model.name: model for model in snapshot.models}
    awaited = {
        (part.worker_id, part.layers): view.model.casefold()
        for view in catalogue.models
        if view.state not in ("ready", "unavailable") and snapshot.in_use(view.model.casefold(), now)
        for part in view.parts
        if part.layers
    }
    for worker in snapshot.workers.values():
        for status in worker.status.models:
            name, use = status.model.casefold(), snapshot.uses.get(status.model.casefold(), Use())
            if not status.assigned:
                layers = status.layers
                if layers and status.state == "idle" and awaited.get((worker.worker, layers)) == name:
                    yield worker.link, Load(status.names[0], "live" if use.live_at == use.at else "job")
            elif status.state in ("loading", "ready") and name in models and name not in memory.awake:
                model = models[name]
                # A whole copy may also be loaded by a direct call, which the server does not see.
                lately = now - max(model.unloaded_at or 0.0, use.at) < snapshot.timing.silence
                if status.layers or (lately and turns.dismissed(model, None, snapshot, now)):
                    yield worker.link, Unload(status.model)
