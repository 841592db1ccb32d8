"""A pool's offers, sorted into those that are alike, so that a question need be put to only one of each."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from gpupool.protocol.lanes import Lane
from gpupool.server.dispatch import choice
from gpupool.server.dispatch.demand import Needs
from gpupool.server.dispatch.machine import Machine, Offer
from gpupool.server.dispatch.queue import LANES


@dataclass
class _Sort:
    rooms: dict[Offer, dict[Lane, int]] = field(default_factory=dict)
    total: dict[Lane, int] = field(default_factory=lambda: dict.fromkeys(LANES, 0))

    def count(self, offer: Offer) -> None:
        for lane, before in self.rooms[offer].items():
            self.rooms[offer][lane] = now = choice.room(offer, lane)
            self.total[lane] += now - before

    def add(self, offer: Offer) -> None:
        self.rooms[offer] = dict.fromkeys(LANES, 0)

    def remove(self, offer: Offer) -> None:
        for lane, room in self.rooms.pop(offer).items():
            self.total[lane] -= room


class Sorts:
    """Offers of one sort differ only in their machine, its load and speed, and their fingerprint."""

    def __init__(self) -> None:
        self._sorts: dict[Hashable, _Sort] = {}
        self._filed: dict[Machine, list[tuple[Hashable, Offer]]] = {}

    def samples(self) -> Iterator[Offer]:
        return (next(iter(sort.rooms)) for sort in self._sorts.values())

    def room(self, needs: Needs) -> int:
        """As `choice.room`, over all that are eligible. The needs must name no worker and no fingerprint."""
        sorts = zip(self._sorts.values(), self.samples(), strict=True)
        return sum(sort.total[needs.lane] for sort, sample in sorts if choice.eligible(needs, sample))

    def file(self, machine: Machine) -> None:
        """After a change in what its worker reports, or in its rings. `count` must follow."""
        for traits, offer in self._filed.get(machine, ()):
            self._sorts[traits].remove(offer)
            if not self._sorts[traits].rooms:
                del self._sorts[traits]
        self._filed[machine] = [(_traits(offer), offer) for offer in machine.offers.values()]
        for traits, offer in self._filed[machine]:
            self._sorts.setdefault(traits, _Sort()).add(offer)

    def count(self, machine: Machine) -> None:
        """After a change in its room."""
        for traits, offer in self._filed[machine]:
            self._sorts[traits].count(offer)


def _traits(offer: Offer) -> Hashable:
    model, machine = offer.model, offer.machine
    return (
        (model.names, model.type, model.state, model.info is None, model.context, offer.context),
        (model.assigned is None, model.assigned and model.assigned.context, offer.is_head, offer.ready),
        (offer.worker.online, machine.lending, offer.guest, machine.region, offer.within(machine.region)),
    )
