"""The workers that one model could go to, as the planner sees them, and why the others are passed over."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from gpupool.hub.selection import spell_bytes
from gpupool.modelspec.footprint import Footprint
from gpupool.planning import Forecast, Host, Link, Pace, Plan, Stage, forecast, place
from gpupool.protocol.assignments import Capacity
from gpupool.protocol.rings import BlockRange, Reach
from gpupool.server.bus import Presence
from gpupool.server.models.entry import PoolModel
from gpupool.server.models.rings import loaded_parts
from gpupool.server.models.room import Holding, Room
from gpupool.server.models.state import Bars, Snapshot

_COUNTS_TASKS = "its owner limits how many tasks it takes, which a stage cannot count"

_Links = tuple[tuple[tuple[str, str], Link | None], ...]


class Candidates:
    def __init__(self, model: PoolModel, snapshot: Snapshot, bars: Bars) -> None:
        """`bars` are those in force."""
        self.model = model
        self.workers = snapshot.workers
        self.usable: dict[str, Capacity] = {}  # by worker id, as is the next
        self.refusals: dict[str, str] = {}
        self.pinned: list[Holding] = []
        for worker in snapshot.workers.values():
            bar, capacity = bars.get((worker.worker, model.name)), worker.status.capacity
            if reason := resting(worker) or (bar and bar.reason):
                self.refusals[worker.worker] = reason
            elif pins := list(self._pins(worker)):
                self.pinned += pins
            elif reason := self._unfit(worker):
                self.refusals[worker.worker] = reason
            elif capacity:
                self.usable[worker.worker] = capacity

    def is_guest(self, holding: Holding) -> bool:
        return self.workers[holding.worker].guest

    def copies(self, room: Room) -> list[Holding]:
        """Where it fits whole, once models that load on demand make way: one card of each worker."""
        found = []
        for worker, capacity in self.usable.items():
            free = room.free(worker, capacity, self.model.name, firm_only=True)
            for card in sorted(capacity.cards, key=lambda each: -free[each.number]):
                if (need := self.model.footprint.need(on_card=card.device != "cpu")) <= free[card.number]:
                    found.append((-card.bandwidth, Holding(worker, card.number, None, need)))
                    break
        return [holding for _, holding in sorted(found, key=lambda each: each[0])]

    def fits(self, holdings: Sequence[Holding], room: Room) -> bool:
        return all(
            each.bytes <= room.free(each.worker, self.usable[each.worker], self.model.name).get(each.card, 0)
            for each in holdings
            if each not in self.pinned
        )

    def too_small(self, worker: str, room: Room) -> str:
        capacity = self.usable[worker]
        free = max(room.free(worker, capacity, self.model.name, firm_only=True).values())
        need = min(self.model.footprint.need(on_card=card.device != "cpu") for card in capacity.cards)
        return f"it has {spell_bytes(free)} of memory for the model, which needs {spell_bytes(need)}"

    def hosts(self, room: Room, *, guests: bool = True, sure: Sequence[Holding] = ()) -> tuple[Host, ...]:
        """One for each card, and each pinned part. The memory of `sure` is the model's in any case."""
        hosts = [self._host(each.worker, each.card, 0, each.layers) for each in self.pinned]
        for worker, capacity in self.usable.items():
            for card, free in room.free(worker, capacity, self.model.name).items():
                own = sum(each.bytes for each in sure if (each.worker, each.card) == (worker, card))
                hosts.append(self._host(worker, card, max(free, own), None))
        return tuple(host for host in hosts if guests or not host.guest)

    def plan(self, hosts: tuple[Host, ...], held: Sequence[Holding], *, improve: bool) -> Plan:
        known = {host.id for host in hosts}
        stages = tuple(stage for stage in map(self._stage, held) if stage.host in known)
        return _place(self.model.footprint, hosts, self._links(hosts), stages, improve)

    def forecast(self, chain: Sequence[Holding]) -> Forecast:
        hosts = self.hosts(Room())
        return forecast(self.model.footprint, [*map(self._stage, chain)], hosts, dict(self._links(hosts)))

    def holdings(self, stages: Sequence[Stage], hosts: Sequence[Host]) -> tuple[Holding, ...]:
        found, by_id = [], {host.id: host for host in hosts}
        for stage in stages:
            (worker, card), host = whose(stage.host), by_id[stage.host]
            if host.pinned:
                found.append(Holding(worker, card, stage.layers, 0))
            elif stage.layers == BlockRange(0, self.model.footprint.layers):
                need = self.model.footprint.need(on_card=host.on_card)
                found.append(Holding(worker, card, None, min(need, host.free), spills=need > host.free))
            else:
                found.append(Holding(worker, card, stage.layers, stage.bytes))
        return tuple(found)

    def _stage(self, holding: Holding) -> Stage:
        layers = holding.layers or BlockRange(0, self.model.footprint.layers)
        return Stage(f"{holding.worker}/{holding.card}", layers, holding.bytes)

    def _host(self, worker_id: str, number: int, free: int, pinned: BlockRange | None) -> Host:
        worker, capacity = self.workers[worker_id], self.usable.get(worker_id)
        status = worker.status
        card = next((each for each in capacity.cards if each.number == number), None) if capacity else None
        listens = capacity.listens if capacity else not worker.guest
        return Host(
            id=f"{worker_id}/{number}",
            name=status.name,
            free=free,
            on_card=bool(card and card.device != "cpu"),
            pace=Pace(card.bandwidth, card.flops) if card else None,
            uplink=_link(status.reaches.server),
            region=status.region.casefold(),
            reachable=status.peer is not None if loaded_parts(worker) else listens,
            guest=worker.guest,
            spill=capacity.spill_bytes if capacity else 0,
            pinned=pinned,
            refusal=None if pinned or (capacity and capacity.stages) else _COUNTS_TASKS,
            worker=worker_id,
        )

    def _links(self, hosts: Sequence[Host]) -> _Links:
        ids: dict[str, list[str]] = {}
        for host in hosts:
            ids.setdefault(whose(host.id)[0], []).append(host.id)
        links: dict[tuple[str, str], Link | None] = {}
        for worker, own in ids.items():
            for peer, reach in self.workers[worker].status.reaches.peers.items():
                links |= {(one, other): _link(reach) for one in own for other in ids.get(peer, ())}
        return tuple(links.items())

    def _pins(self, worker: Presence) -> Iterator[Holding]:
        """Each passes for a card of its own."""
        for number, each in enumerate(worker.status.models):
            own = not each.assigned and each.state != "failed" and each.model.casefold() == self.model.name
            if own and each.layers and 0 < each.layers.end - each.layers.start < self.model.outline.layers:
                yield Holding(worker.worker, number, each.layers, 0)

    def _unfit(self, worker: Presence) -> str | None:
        capacity, outline = worker.status.capacity, self.model.outline
        if capacity is None or not capacity.cards:
            if any(not each.assigned for each in worker.status.models):
                return "it serves only the models that its owner names, by `--model` or in its settings"
            return "it is still starting"
        if outline.kind not in capacity.types:
            return f"it does not serve the type {outline.kind}: see its supported_types and installed extras"
        disk = capacity.storage_bytes
        whole = any(
            self.model.footprint.need(on_card=c.device != "cpu") <= c.memory_bytes for c in capacity.cards
        )
        if whole and disk is not None and disk < outline.download_bytes:
            download = spell_bytes(outline.download_bytes)
            return f"the download takes {download}, and its storage.max_gb allows {spell_bytes(disk)}"
        return None


def whose(host_id: str) -> tuple[str, int]:
    """A host's worker and card."""
    worker, _, card = host_id.rpartition("/")
    return worker, int(card)


def resting(worker: Presence) -> str | None:
    lending = worker.status.lending
    if lending.state == "online":
        return None
    return f"it is not lending now ({lending.reason or lending.state:.200})"


def _link(reach: Reach | None) -> Link | None:
    return Link(reach.round_trip, reach.up, reach.down) if reach else None


@lru_cache(maxsize=256)  # most decisions ask what the last one did
def _place(
    footprint: Footprint, hosts: tuple[Host, ...], links: _Links, held: tuple[Stage, ...], improve: bool
) -> Plan:
    return place(footprint, hosts, dict(links), held, improve)
