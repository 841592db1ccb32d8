"""Where each of the pool's models goes: whole on every worker that holds it, else split. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpupool.planning import Plan
from gpupool.protocol.assignments import Assignment
from gpupool.protocol.frames import ModelStatus
from gpupool.server.bus import Presence
from gpupool.server.models import turns
from gpupool.server.models.bars import in_force
from gpupool.server.models.candidates import Candidates
from gpupool.server.models.entry import PoolModel
from gpupool.server.models.room import Holding, Room
from gpupool.server.models.state import Memory, Snapshot, Use

_STEADY_SILENCES = 4  # a placement that works is changed only once its pool and model are quiet for so long


@dataclass
class Layout:
    candidates: Candidates
    held: list[Holding]  # before this decision, on usable workers: first those in its latest ring
    chain: tuple[Holding, ...] = ()  # the parts of a split, in layer order
    extras: tuple[Holding, ...] = ()  # stand-ins, or what is left of a split that cannot run
    copies: list[Holding] = field(default_factory=list)  # the best first
    first_copy: Holding | None = None  # that has memory set aside
    awake: bool = False  # it has the memory that it needs, or keeps what it had
    undecided: bool = False  # its repair waits for a request, or for its workers to come back
    plan: Plan | None = None

    @property
    def model(self) -> PoolModel:
        return self.candidates.model

    @property
    def runs(self) -> bool:
        return bool(self.chain or self.copies)


def assigned_to(worker: Presence, memory: Memory) -> Sequence[Assignment]:
    """What it was last asked to hold. On a new link, what it says that it was asked."""
    if sent := memory.sent.get(worker.link):
        return sent.models
    return [model.assigned for model in worker.status.models if model.assigned]


def report_of(worker: Presence, model: PoolModel, holding: Holding) -> ModelStatus | None:
    same = (each for each in worker.status.models if each.layers == holding.layers)
    same = (each for each in same if each.model.casefold() == model.name)
    return next((each for each in same if not each.assigned or model.is_in(each.assigned)), None)


class Arrangement:
    """One decision. Models take memory in their order, then loaded copies, and stand-ins get the rest."""

    def __init__(self, snapshot: Snapshot, memory: Memory, now: float) -> None:
        self._snapshot, self._memory, self._now = snapshot, memory, now
        self.lasting = Room()  # taken by the models that are kept loaded
        self._room = Room()  # by all that have come so far
        self._crowded = Room()  # also by those that are loaded, and have yet to come
        self._kept: set[tuple[str, str]] = set()  # the models and workers whose assignments say "loaded"
        bars = in_force(memory.bars, now)
        self.layouts = {
            model.name: self._begin(Candidates(model, snapshot, bars)) for model in snapshot.models
        }
        wanted = [model.name for model in turns.wanted(snapshot, memory.awake, now)]
        for name in [*wanted, *(name for name in self.layouts if name not in wanted)]:
            self._place(self.layouts[name], name in wanted)
        awake = [self.layouts[name] for name in wanted if self.layouts[name].awake]
        for layout in awake:
            self._room.take(layout.model.name, self._loaded_copies(layout), firm=False)
        for layout in awake:
            self._add_stand_ins(layout)

    def copies_now(self, layout: Layout) -> list[Holding]:
        """Those that fit beside what is loaded for good. A worker that holds a part gets no copy."""
        roomy = {each.worker for each in layout.candidates.copies(self._room)}
        busy = {each.worker for each in (*layout.chain, *layout.extras)}
        return [
            each
            for each in layout.copies
            if (each.spills or each.worker in roomy) and each.worker not in busy
        ]

    def _begin(self, candidates: Candidates) -> Layout:
        model, held = candidates.model, []
        for worker, capacity in candidates.usable.items():
            for each in assigned_to(self._snapshot.workers[worker], self._memory):
                if model.is_in(each):
                    roomiest = max(capacity.cards, key=lambda card: card.memory_bytes)
                    card = roomiest.number if each.card is None else each.card
                    size = roomiest.memory_bytes if each.bytes is None else each.bytes
                    holding = Holding(worker, card, each.layers, size, spills=each.bytes is None)
                    spare = each.ring is None and (worker, model.name) not in self._memory.seated
                    held.append((spare, holding))
                    if each.loaded:
                        self._crowded.take(model.name, [holding])
                        self._kept.add((model.name, worker))
        return Layout(candidates, [holding for _, holding in sorted(held, key=lambda each: each[0])])

    def _place(self, layout: Layout, wanted: bool) -> None:
        candidates = layout.candidates
        layout.copies = candidates.copies(self.lasting)
        trusted = any(not candidates.is_guest(each) for each in layout.copies)
        if not trusted or (any(each.layers for each in layout.held) and not self._may_improve(layout)):
            self._split(layout, wanted, only_as_held=trusted)
        if wanted:
            self._wake(layout)

    def _split(self, layout: Layout, wanted: bool, *, only_as_held: bool) -> None:
        """With `only_as_held` the model fits whole, so a split lasts only while it has all its parts."""
        candidates, snapshot, now = layout.candidates, self._snapshot, self._now
        held = [each for each in layout.held if each.layers or each.spills]
        rooms = [self._crowded, self._room, self.lasting] if wanted or not held else [self.lasting]
        options = []
        for room in rooms:
            hosts = candidates.hosts(room, guests=not layout.copies)
            plan = candidates.plan(hosts, held, improve=self._may_improve(layout) or not held)
            chain = candidates.holdings(plan.stages, hosts)
            flaws = not chain, any(map(candidates.is_guest, chain)), any(each.spills for each in chain)
            if chain or room is self.lasting:
                options.append((flaws, plan, chain, candidates.holdings(plan.stand_ins, hosts)))
            if not any(flaws):
                break
        _, layout.plan, chain, stand_ins = min(options, key=lambda each: each[0])

        places = {each[:3] for each in (*held, *candidates.pinned)}
        repaired = any(each[:3] not in places for each in chain)
        if only_as_held and (repaired or not chain):
            return
        moves = {each[:3] for each in held} - {each[:3] for each in (*chain, *stand_ins)}
        settled = now - self._memory.roster_at >= snapshot.timing.silence
        early = snapshot.young(now) or not (settled or snapshot.in_use(layout.model.name, now))
        layout.undecided = bool(repaired and moves and early)
        if (
            layout.undecided or not chain
        ):  # the survivors stay, so that a worker's return is all that it takes
            layout.extras = tuple(each for each in held if each.layers)
        elif chain[0].layers:
            layout.chain = chain
            layout.extras = _beside(layout, stand_ins)
        elif chain[0].spills:
            layout.copies.insert(0, chain[0])

    def _may_improve(self, layout: Layout) -> bool:
        snapshot = self._snapshot
        # A ring with a guest is shut to most keys, so it does not get to finish its work first.
        shut = any(layout.candidates.is_guest(each) for each in layout.held if each.layers)
        used_at = 0.0 if shut else snapshot.uses.get(layout.model.name, Use()).at
        stirred = max(self._memory.roster_at, used_at)
        arriving = any(report and report.download for report in self._reports(layout, layout.copies))
        return not arriving and self._now - stirred >= _STEADY_SILENCES * snapshot.timing.silence

    def _wake(self, layout: Layout) -> None:
        model, candidates = layout.model, layout.candidates
        parts = [each for each in layout.chain or layout.extras if each not in candidates.pinned]
        if layout.chain or not layout.copies:
            was_awake = model.name in self._memory.awake
            if (layout.chain or (was_awake and parts)) and candidates.fits(parts, self._room):
                self._take(layout, parts, firm=True)
            return
        loaded = {each.worker for each in self._loaded_copies(layout)}
        roomy = [*candidates.copies(self._room), *(each for each in layout.copies if each.spills)]
        if roomy and (model.keep_loaded or loaded or self._snapshot.in_use(model.name, self._now)):
            layout.first_copy = min(
                roomy,
                key=lambda each: (
                    candidates.is_guest(each),
                    (model.name, each.worker) not in self._kept,
                    each.worker not in loaded,
                    not candidates.fits([each], self._crowded),
                ),
            )
            self._take(layout, [layout.first_copy], firm=model.keep_loaded)

    def _take(self, layout: Layout, holdings: Sequence[Holding], *, firm: bool) -> None:
        layout.awake = True
        for room in (self._room, self._crowded, self.lasting)[: 3 if layout.model.keep_loaded else 2]:
            room.take(layout.model.name, holdings, firm=firm)

    def _loaded_copies(self, layout: Layout) -> list[Holding]:
        reports = zip(layout.copies, self._reports(layout, layout.copies), strict=True)
        return [each for each, report in reports if report and report.state in ("loading", "ready")]

    def _reports(self, layout: Layout, holdings: Sequence[Holding]) -> Iterator[ModelStatus | None]:
        return (report_of(self._snapshot.workers[each.worker], layout.model, each) for each in holdings)

    def _add_stand_ins(self, layout: Layout) -> None:
        if not layout.chain:
            return
        candidates = layout.candidates
        hosts = candidates.hosts(self._room, guests=not layout.copies, sure=layout.chain)
        plan = candidates.plan(hosts, [*layout.chain, *layout.extras], improve=False)
        layout.extras = _beside(layout, candidates.holdings([*plan.stages, *plan.stand_ins], hosts))
        self._room.take(layout.model.name, [each for each in layout.extras if each not in candidates.pinned])


def _beside(layout: Layout, others: Sequence[Holding]) -> tuple[Holding, ...]:
    """Those that could stand in: on a worker that holds no other part or copy, and one head at most."""
    used = {each.worker for each in (*layout.chain, *layout.copies)}
    apart = {
        (each.worker, each.layers.start): each for each in others if each.layers and each.worker not in used
    }
    return tuple(apart.values())
