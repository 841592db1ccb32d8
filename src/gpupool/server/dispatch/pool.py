"""One server's picture of the pool, built from bus messages. It is advice: only a worker admits a task."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import count, islice

from msgspec.structs import replace

from gpupool.protocol.pool_models import ModelView, RingView
from gpupool.server.bus import Catalogue, Presence
from gpupool.server.dispatch.choice import has_room, rank
from gpupool.server.dispatch.demand import Needs
from gpupool.server.dispatch.machine import Machine, Offer
from gpupool.server.dispatch.regions import nearest_first
from gpupool.server.dispatch.sorts import Sorts

SHORTLIST = 8  # offers taken from the head of each ranking

_Group = tuple[str, bool, str | None]  # a model's name, whether a guest serves it, and its region
_Entry = tuple[tuple[float, float], int, Offer]  # the serial number keeps offers from being compared


class Pool:
    def __init__(self, patience: int) -> None:
        """A worker that is not announced for `patience` beats goes offline."""
        self.machines: dict[str, Machine] = {}  # by worker id
        self.sorts = Sorts()
        self.catalogue = Catalogue(())
        self.listed: dict[str, ModelView] = {}  # the catalogue's models, by each casefolded name
        self._rings: dict[tuple[str, str], RingView] = {}  # by their heads' workers and casefolded models
        self._patience = patience
        self._silent_beats: dict[str, int] = {}  # for each worker that is online
        self._serving: dict[str, dict[Offer, None]] = defaultdict(dict)  # by casefolded name
        self._rankings: dict[_Group, list[_Entry]] = defaultdict(list)  # the offers with room, best first
        self._entries: dict[Machine, list[tuple[_Group, _Entry]]] = {}
        self._serials = count()

    @property
    def workers(self) -> list[Presence]:
        return [machine.worker for machine in self.machines.values()]

    def offers(self) -> list[Offer]:
        return [offer for machine in self.machines.values() for offer in machine.offers.values()]

    def serving(self, name: str) -> Collection[Offer]:
        """The offers of the model with that casefolded name, in any state."""
        return self._serving.get(name, ())

    def shortlist(self, needs: Needs, suits: Callable[[Offer], bool]) -> list[Offer]:
        """The best few overall and in the nearest region that has any, at one cost for any size of pool."""

        def best(region: str | None) -> Iterable[Offer]:
            for guest in (False, True) if needs.guests else (False,):
                ranking = self._rankings.get((needs.model, guest, region), ())
                yield from islice(filter(suits, (entry[2] for entry in ranking)), SHORTLIST)

        found = list(best(None if needs.cross_region else needs.region))
        if needs.region and needs.cross_region and len(found) >= SHORTLIST:
            found += next(filter(None, (list(best(each)) for each in nearest_first(needs.region))), ())
        return found

    def rerank(self, machine: Machine) -> None:
        """Call it after any change to the machine or its offers."""
        self.sorts.count(machine)
        for group, entry in self._entries.pop(machine, ()):
            ranking = self._rankings[group]
            del ranking[bisect_left(ranking, entry[:2])]
            if not ranking:
                del self._rankings[group]
        entries = self._entries[machine] = []
        for offer in machine.offers.values():
            if has_room(offer, "live"):
                entry = rank(offer), next(self._serials), offer
                for name in offer.names:
                    for region in (None, machine.region):
                        group = name, offer.guest, region
                        insort(self._rankings[group], entry)
                        entries.append((group, entry))

    def hear(self, news: Presence) -> Machine | None:
        """The machine, if that changed it."""
        machine = self.machines.get(news.worker)
        known = machine and machine.worker
        if known and known.online and known.link != news.link and known.since > news.since:
            return None  # from a connection that the worker has since replaced
        if news.online:
            self._silent_beats[news.worker] = 0
        else:
            self._silent_beats.pop(news.worker, None)
        if news == known:
            return None
        if machine:
            self._unlist(machine)
            machine.follow(news)
        else:
            machine = self.machines[news.worker] = Machine(news)
        for offer in machine.offers.values():
            for name in offer.names:
                self._serving[name][offer] = None
        self._give_rings(machine)
        return machine

    def learn(self, catalogue: Catalogue) -> list[Machine]:
        """The machines whose rings that changed."""
        self.catalogue = catalogue
        self.listed = {name.casefold(): model for model in catalogue.models[::-1] for name in model.names}
        rings = {
            (ring.members[0].worker_id, model.model.casefold()): ring
            for model in catalogue.models
            for ring in model.rings
        }
        heads = {worker for (worker, _), _ in rings.items() ^ self._rings.items()}
        self._rings = rings
        changed = [self.machines[worker] for worker in sorted(heads & self.machines.keys())]
        for machine in changed:
            self._give_rings(machine)
        return changed

    def beat(self) -> list[Presence]:
        """The news to hear of the workers that have been silent for too long."""
        for worker in self._silent_beats:
            self._silent_beats[worker] += 1
        silent = [worker for worker, beats in self._silent_beats.items() if beats > self._patience]
        return [replace(self.machines[worker].worker, online=False) for worker in silent]

    def _give_rings(self, machine: Machine) -> None:
        for offer in machine.offers.values():
            before = offer.ring_epoch
            key = machine.worker.worker, offer.model.model.casefold()
            offer.ring = self._rings.get(key) if offer.is_head else None
            offer.epoch += offer.ring_epoch != before
        self.sorts.file(machine)
        self.rerank(machine)

    def _unlist(self, machine: Machine) -> None:
        for offer in machine.offers.values():
            for name in offer.names:
                del self._serving[name][offer]
                if not self._serving[name]:
                    del self._serving[name]
