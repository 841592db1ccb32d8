"""One server's picture of the pool, built from bus messages. It is advice: only a worker admits a task."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from gpupool.protocol.frames import ModelStatus
from gpupool.server.bus import Presence


@dataclass(frozen=True)
class Offer:
    """A model on a worker."""

    worker: Presence
    model: ModelStatus

    @property
    def ready(self) -> bool:
        return self.worker.online and self.model.state == "ready"


class Pool:
    def __init__(self, patience: int) -> None:
        """A worker that is not announced for `patience` beats goes offline."""
        self._patience = patience
        self._workers: dict[str, Presence] = {}
        self._silent_beats: dict[str, int] = {}  # for each link that is online

    @property
    def workers(self) -> Collection[Presence]:
        return self._workers.values()

    def offers(self) -> list[Offer]:
        return [Offer(worker, model) for worker in self.workers for model in worker.status.models]

    def reaches(self, link: str) -> bool:
        return link in self._silent_beats

    def hear(self, news: Presence) -> bool:
        """True if that changed the picture."""
        known = self._workers.get(news.worker)
        if known and known.online and known.link != news.link and known.since > news.since:
            return False  # from a connection that the worker has since replaced
        if known:
            self._silent_beats.pop(known.link, None)
        if news.online:
            self._silent_beats[news.link] = 0
        self._workers[news.worker] = news
        return news != known

    def beat(self) -> bool:
        """True if a worker went offline."""
        for link in self._silent_beats:
            self._silent_beats[link] += 1
        silent = [
            worker for worker in self.workers if self._silent_beats.get(worker.link, 0) > self._patience
        ]
        for worker in silent:
            self.hear(replace(worker, online=False))
        return bool(silent)
