"""A worker and its models as one dispatcher knows them: what they report, hold, and have shown. No I/O."""

from collections import Counter
from dataclasses import dataclass, field

from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.lanes import Lane
from gpupool.protocol.pool_models import RingView
from gpupool.server.bus import Presence
from gpupool.server.dispatch.speed import Speed

_FAILURE_HALF_LIFE = 300.0  # seconds
_FORGIVEN = 0.01


@dataclass(eq=False)
class Offer:
    """A model on a worker: a whole one, or the head of a ring."""

    machine: "Machine" = field(repr=False)
    model: ModelStatus
    names: frozenset[str] = frozenset()  # casefolded
    speed: Speed = field(default_factory=Speed)
    epoch: int = 0  # rises whenever its prefix cache is lost
    tasks: int = 0
    urgent: int = 0  # sequences of live requests and jobs
    batched: int = 0  # sequences of batch lines
    alone: Lane | None = None  # the lane of a crash's suspect that has the engine to itself
    elsewhere: Counter[Lane] = field(default_factory=Counter)  # other replicas' tasks, as of a beat ago
    loads_asked: int = 0  # since its state last changed
    ring: RingView | None = None  # that the reconciler has formed for this head

    @property
    def worker(self) -> Presence:
        return self.machine.worker

    @property
    def ready(self) -> bool:
        loaded = self.machine.worker.online and self.model.state == "ready" and self.model.info is not None
        return loaded and (not self.is_head or self._closed)

    @property
    def is_head(self) -> bool:
        info = self.model.info
        return info.part is not None if info else self.model.layers is not None

    @property
    def _closed(self) -> bool:
        report = self.model.ring
        return bool(self.ring and report and (report.epoch, report.state) == (self.ring.epoch, "closed"))

    @property
    def ring_epoch(self) -> int | None:
        return self.ring.epoch if self.ring else None

    @property
    def route(self) -> tuple[str, ...]:
        """The names of its workers, in layer order."""
        return tuple(each.worker for each in self.ring.members) if self.ring else (self.worker.status.name,)

    @property
    def guest(self) -> bool:
        """Whether a guest's machine sees its tasks."""
        return any(each.guest for each in self.ring.members) if self.ring else self.worker.guest

    def within(self, region: str | None) -> bool:
        """Whether all of it is in the region with that casefolded label."""
        members = self.ring.members if self.ring else ()
        return self.machine.region == region and all(each.region.casefold() == region for each in members)

    @property
    def max_batch(self) -> int:
        whole = self.ring or self.model.info
        return max(whole.max_batch, 1) if whole else 1

    @property
    def context(self) -> int:
        whole = self.ring or self.model.info
        return whole.context if whole else 0

    def count(self, lane: Lane, tasks: int, sequences: int) -> None:
        """That many begin here, or end if they are negative."""
        self.tasks += tasks
        self.machine.tasks[lane] += tasks
        if lane == "batch":
            self.batched += sequences
        else:
            self.urgent += sequences


class Machine:
    """It outlasts the worker's connections, so that a reconnect erases neither its speed nor its failures."""

    def __init__(self, worker: Presence) -> None:
        self.worker = worker
        self.offers: dict[str, Offer] = {}  # by the model's name in a `Submit`
        self.tasks: Counter[Lane] = Counter()
        self.failures = 0.0  # fading with time
        self.declines = 0  # in a row
        self.rest = 0.0  # seconds for which it should be offered nothing
        self.rest_reason = ""
        self.hours_left = worker.status.lending.ends_in  # seconds
        self.follow(worker)

    @property
    def lending(self) -> bool:
        return self.worker.online and self.worker.status.lending.state == "online"

    @property
    def all_tasks(self) -> Counter[Lane]:
        """With those of the other replicas."""
        return sum((offer.elsewhere for offer in self.offers.values()), self.tasks)

    def follow(self, news: Presence) -> None:
        known, self.worker = self.worker, news
        self.region = news.status.region.casefold()
        lending = news.status.lending
        if lending != known.status.lending:
            self.hours_left = lending.ends_in
        if news.link != known.link or lending.state != known.status.lending.state:
            self.rest = 0.0
        offers = {}
        for model in (each for each in news.status.models if each.takes_tasks):
            offer = offers[model.names[0]] = self.offers.get(model.names[0]) or Offer(self, model)
            if model.state != offer.model.state or news.status.boot != known.status.boot:
                offer.epoch += 1
                offer.loads_asked = 0
            offer.model, offer.names = model, frozenset(name.casefold() for name in model.names)
        self.offers = offers

    def age(self, seconds: float) -> bool:
        """True if that made it a better choice."""
        if self.hours_left is not None:
            self.hours_left -= seconds
        better = 0 < self.rest <= seconds or self.failures > 0
        self.rest = max(self.rest - seconds, 0.0)
        self.failures *= 0.5 ** (seconds / _FAILURE_HALF_LIFE) if self.failures > _FORGIVEN else 0.0
        return better
