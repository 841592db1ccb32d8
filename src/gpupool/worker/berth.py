"""An engine's place in a ring, for one run of its process: it carries hops between the pipe and the peers."""

from collections.abc import Callable

from gpupool.protocol.rings import BlockRange, Ring, RingReport
from gpupool.worker.engine_process import EngineProcess
from gpupool.worker.hops import Hops, Place
from gpupool.worker.pipe import Join, Leave, Passed, Reported


class Berth:
    def __init__(
        self, process: EngineProcess, hops: Hops, on_report: Callable[[RingReport | None], None]
    ) -> None:
        self._process = process
        self._hops = hops
        self._on_report = on_report
        self._place: Place | None = None
        self._epoch = 0

    def join(self, ring: Ring, layers: BlockRange) -> None:
        """Take the place of the member that holds these layers, if there is one."""
        self.leave()
        for index, member in enumerate(ring.members):
            if member.part.layers == layers:
                self._epoch = ring.epoch
                self._process.send(Join(ring, index))
                self._place = self._hops.join(ring, index, self._deliver)
                self._on_report(RingReport(ring.epoch, "joining"))
                return

    def leave(self) -> None:
        if place := self._place:
            self._place = None
            place.leave()
            self._process.send(Leave())
            self._on_report(None)

    def hear(self, news: Passed | Reported) -> None:
        """What was in the pipe when the ring changed is dropped."""
        if self._place is None:
            return
        if isinstance(news, Reported):
            if news.report.epoch == self._epoch:
                self._on_report(news.report)
        elif news.epoch == self._epoch:
            self._place.send(news.data)

    def _deliver(self, data: bytes) -> None:
        if not self._process.backed_up:  # a hop that is missing breaks the ring
            self._process.send(Passed(self._epoch, data))
