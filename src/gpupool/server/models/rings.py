"""Joins loaded parts into rings, whoever placed them: the reconciler, or their owners. No I/O."""

import hmac
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.rings import Member, Part, Ring, RingReport
from gpupool.server.bus import Presence
from gpupool.server.dispatch.regions import round_trip
from gpupool.server.models.state import Formed, Memory, Snapshot

_JOINING_SILENCES = 3  # a ring that has not closed after so many times `Timing.silence` is formed again
_HIGHEST_EPOCH = 2**62  # a worker may report any number


class Loaded(NamedTuple):
    """A part that could be in a ring now."""

    worker: Presence
    status: ModelStatus
    part: Part

    @property
    def member(self) -> Member:
        worker = self.worker
        return Member(worker.worker, worker.status.name, worker.guest, self.part, worker.status.peer)

    @property
    def run(self) -> tuple[str, int]:
        return self.worker.link, self.status.run

    def follows(self, head: "Loaded") -> bool:
        """Owners may each know a pinned model by another name, such as a folder's."""
        named = self.status.model.casefold() == head.status.model.casefold()
        pinned = not (self.status.assigned or head.status.assigned)
        return (named or pinned) and (self.part.weights, self.part.of) == (head.part.weights, head.part.of)


def loaded_parts(worker: Presence) -> list[Loaded]:
    return [
        Loaded(worker, model, part)
        for model in worker.status.models
        if model.state == "ready" and model.info and (part := model.info.part)
        if part.layers == model.layers and 0 <= part.layers.start < part.layers.end <= part.of
    ]


def members(formed: Formed, workers: Mapping[str, Presence]) -> list[Loaded] | None:
    """None if one is gone, has restarted, or is no longer as the ring describes it."""
    found = []
    for member, model, run in zip(formed.ring.members, formed.models, formed.runs, strict=True):
        parts = loaded_parts(workers[member.worker]) if member.worker in workers else []
        same = [each for each in parts if (each.member, each.status.model, each.run) == (member, model, run)]
        if not same:
            return None
        found.append(same[0])
    return found


def fault(formed: Formed, workers: Mapping[str, Presence]) -> RingReport | None:
    """Why a ring whose members are all still there has broken. One that blames itself is believed first."""
    reports = [
        (index, report)
        for index, each in enumerate(members(formed, workers) or ())
        if (report := each.status.ring) and (report.epoch, report.state) == (formed.ring.epoch, "broken")
    ]
    reports.sort(key=lambda each: (each[1].suspect != each[0], each[1].suspect is None))
    return reports[0][1] if reports else None


def is_closed(formed: Formed, head: Loaded) -> bool:
    report = head.status.ring
    return report is not None and (report.epoch, report.state) == (formed.ring.epoch, "closed")


def form(
    parts: Sequence[Loaded], snapshot: Snapshot, memory: Memory, now: float
) -> tuple[tuple[Formed, ...], int]:
    """The rings that those parts make, and the latest epoch. A sound ring is left as it is."""
    free, timing = {_key(each): each for each in parts}, snapshot.timing
    kept: list[tuple[Formed, list[Loaded]]] = []
    for formed in memory.rings:
        if not (chain := members(formed, snapshot.workers)) or any(_key(each) not in free for each in chain):
            continue
        formed, age = formed._replace(closed=formed.closed or is_closed(formed, chain[0])), now - formed.at
        broken = fault(formed, snapshot.workers) and (formed.closed or age >= timing.beat)
        if not broken and (formed.closed or age < _JOINING_SILENCES * timing.silence):
            kept.append((formed, chain))
            for each in chain:
                del free[_key(each)]

    rings = []
    for formed, chain in kept:
        trusted = [each for each in (*chain, *free.values()) if not each.worker.guest]
        heads = [each for each in trusted if each.part.layers.start == 0 and each.follows(chain[0])]
        if any(each.worker.guest for each in chain) and any(_chain(head, trusted) for head in heads):
            free |= {_key(each): each for each in chain}  # without its guests it can serve every key
        else:
            rings.append(formed)

    epoch = memory.epoch
    for guests in (False, True):
        for head in [each for each in free.values() if each.part.layers.start == 0]:
            allowed = [each for each in free.values() if guests or not each.worker.guest]
            if (guests or not head.worker.guest) and (chain := _chain(head, allowed)):
                reported = [each.status.ring.epoch for each in chain if each.status.ring]
                epoch = max([epoch, *(each for each in reported if each < _HIGHEST_EPOCH)]) + 1
                rings.append(_formed(chain, epoch, snapshot.entropy, now))
                for each in chain:
                    del free[_key(each)]
    return tuple(rings), epoch


def _chain(head: Loaded, parts: Collection[Loaded]) -> list[Loaded] | None:
    """From that head to the last layer, over the fewest parts, and then the nearest."""

    def cost(chain: list[Loaded]) -> tuple[int, float]:
        regions = [each.worker.status.region.casefold() for each in chain]
        return len(chain), sum(map(round_trip, regions, regions[1:] + regions[:1]))

    best = {head.part.layers.end: [head]}  # by the layer before which each ends
    for each in sorted(parts, key=lambda each: each.part.layers):
        layers = each.part.layers
        if layers.start in best and each.follows(head):
            longer = [*best[layers.start], each]
            best[layers.end] = min(best.get(layers.end, longer), longer, key=cost)
    return best.get(head.part.of) if head.part.layers.end < head.part.of else None


def _formed(chain: list[Loaded], epoch: int, entropy: bytes, now: float) -> Formed:
    ring = Ring(epoch, tuple(each.member for each in chain), hmac.digest(entropy, b"%d" % epoch, "sha256"))
    return Formed(ring, tuple(each.status.model for each in chain), tuple(each.run for each in chain), now)


def _key(each: Loaded) -> tuple[str, str, Part]:
    return each.worker.worker, each.status.model, each.part
