"""What the other replicas run and have waiting. It guides the choice of a worker, but takes no seat.

A seat that another replica has freed would be known here only a beat later, and a live request would wait
behind that replica's jobs. So each fills a worker by its own count, and the worker orders what it is given.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gpupool.protocol.lanes import Lane
from gpupool.server.bus import CENSUS, DEPARTED, Bus, BusMessage, Departed, Running, Tasks, Waiting
from gpupool.server.dispatch.pool import Pool
from gpupool.server.dispatch.seating import Seating


class Census:
    def __init__(self, pool: Pool, seating: Seating, bus: Bus, patience: int) -> None:
        """A replica's tasks are forgotten after `patience` beats without word from it."""
        self._pool = pool
        self._seating = seating
        self._bus = bus
        self._patience = patience
        self._name = seating.switchboard.subject
        self._others: dict[str, Tasks] = {}  # these two go by replica
        self._silent_beats: dict[str, int] = {}
        self._was_connected = True
        self._shared: set[str] = set()  # the workers that run other replicas' tasks

    def waiting(self) -> Iterator[Waiting]:
        """Here and on the others."""
        yield from self._own_waiting()
        for tasks in self._others.values():
            yield from tasks.waiting

    def beat(self) -> None:
        if self._bus.connected and not self._was_connected:  # the silence was this replica's own
            self._silent_beats = dict.fromkeys(self._silent_beats, 0)
        self._was_connected = self._bus.connected
        for name in list(self._others):
            self._silent_beats[name] += 1
            if self._silent_beats[name] > self._patience:
                del self._others[name], self._silent_beats[name]
                self._apply()
                self._bus.publish(DEPARTED, Departed(name))
        running = self._own_running() if self._others else ()  # a server that is alone need not count
        waiting = tuple(self._own_waiting()) if self._others else ()
        self._bus.publish(CENSUS, Tasks(self._name, running, waiting))

    def hear(self, tasks: BusMessage) -> None:
        assert isinstance(tasks, Tasks)
        if tasks.replica != self._name:
            self._others[tasks.replica], self._silent_beats[tasks.replica] = tasks, 0
            self._apply()

    def _own_running(self) -> tuple[Running, ...]:
        attempts = (each for each in self._seating.switchboard.attempts() if not each.released)
        counts = Counter((each.worker.worker, each.task.model, each.task.lane) for each in attempts)
        return tuple(Running(*where, count) for where, count in counts.items())

    def _own_waiting(self) -> Iterator[Waiting]:
        groups: dict[tuple[str | None, Lane], list[int]] = defaultdict(list)
        for claim in self._seating.queue:
            groups[claim.demand.needs.region, claim.demand.needs.lane].append(claim.waited)
        return (Waiting(*group, len(waits), max(waits)) for group, waits in groups.items())

    def _apply(self) -> None:
        by_worker: dict[str, list[Running]] = {worker: [] for worker in self._shared}
        for tasks in self._others.values():
            for each in tasks.running:
                by_worker.setdefault(each.worker, []).append(each)
        self._shared = {worker for worker, running in by_worker.items() if running}
        for worker, running in by_worker.items():
            if machine := self._pool.machines.get(worker):
                for name, offer in machine.offers.items():
                    offer.elsewhere = Counter()
                    for each in running:
                        offer.elsewhere[each.lane] += each.count if each.model == name else 0
                self._pool.rerank(machine)
