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

    def follow(self, rings: Iterable[Ring]) -> None:
        """These are all the rings that the worker has been given."""
        self._onward = {
            ring.inlet(index): _subject(member.worker)
            for ring in rings
            for index, member in enumerate(ring.members)
            if ring.members[index - 1].worker == self._worker
        }

    def pass_on(self, hop: Hop) -> None:
        if subject := self._onward.get(hop.inlet):
            self._bus.publish(subject, hop)


def _subject(worker: str) -> str:
    return f"hops.{worker}"
