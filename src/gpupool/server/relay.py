"""Passing hops between workers that cannot reach each other: only from a ring's member to the next."""

from collections.abc import Iterable

from gpupool.protocol.rings import Hop, Ring
from gpupool.server.bus import Bus


class Relay:
    """One worker's part in it."""

    def __init__(self, worker: str, bus: Bus) -> None:
        self.subject = _subject(worker)
        self._worker = worker
        self._bus = bus
        self._onward: dict[str, str] = {}  # the next members' inlets, and the subjects that reach them
        self._inlets: set[str] = set()  # the worker's own

    def follow(self, rings: Iterable[Ring]) -> set[str]:
        """These are all the rings that the worker has been given. Gives the inlets that it has lost."""
        earlier, self._inlets, self._onward = self._inlets, set(), {}
        for ring in rings:
            for index, member in enumerate(ring.members):
                if member.worker == self._worker:
                    self._inlets.add(ring.inlet(index))
                if ring.members[index - 1].worker == self._worker:
                    self._onward[ring.inlet(index)] = _subject(member.worker)
        return earlier - self._inlets

    def pass_on(self, hop: Hop) -> None:
        if subject := self._onward.get(hop.inlet):
            self._bus.publish(subject, hop)


def _subject(worker: str) -> str:
    return f"hops.{worker}"
