"""What the reconciler decides from, and what it carries from one decision to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpupool.protocol.frames import Assign
from gpupool.protocol.rings import Ring
from gpupool.protocol.timing import Timing
from gpupool.server.bus import Presence
from gpupool.server.models.entry import PoolModel


class Use(NamedTuple):
    """When a task last ran on a model or waited for it, in Unix seconds like every time here."""

    at: float = 0.0
    live_at: float = 0.0


@dataclass(frozen=True)
class Snapshot:
    models: tuple[PoolModel, ...]
    workers: Mapping[str, Presence]  # those that are linked, by id
    uses: Mapping[str, Use]  # by casefolded id
    timing: Timing
    started_at: float
    entropy: bytes  # from which rings' secrets are drawn

    def in_use(self, name: str, now: float) -> bool:
        """Dispatchers say so at each beat, and the bus may drop one message."""
        return now - self.uses.get(name, Use()).at < 2.5 * self.timing.beat

    def young(self, now: float) -> bool:
        """Whether workers may still be finding their way back to a restarted server."""
        return now - self.started_at < self.timing.silence


class Bar(NamedTuple):
    """Keeps a model off a worker that failed to load it, or broke its ring."""

    reason: str
    until: float
    strikes: int
    keeps_layers: bool  # it may only have had a bad moment
    boot: str  # a restart lifts it,
    added_at: float | None  # and so does adding the model again


class Wake(NamedTuple):
    """A model has the memory that it needs."""

    since: float
    turn_from: float  # when it had finished loading


class Formed(NamedTuple):
    ring: Ring
    models: tuple[str, ...]  # as each member names it
    runs: tuple[tuple[str, int], ...]  # each member's link, and its engine's run
    at: float
    closed: bool = False  # it has been, at some time


Bars = Mapping[tuple[str, str], Bar]  # by worker id and casefolded model


@dataclass(frozen=True)
class Memory:
    """None of it is stored: after a restart, the workers' reports say what they hold."""

    sent: Mapping[str, Assign] = field(default_factory=dict)  # by link
    bars: Bars = field(default_factory=dict)
    awake: Mapping[str, Wake] = field(default_factory=dict)  # by casefolded id
    rings: tuple[Formed, ...] = ()
    seated: frozenset[tuple[str, str]] = frozenset()  # as in `Bars`: who was in each model's latest rings
    epoch: int = 0  # the latest
    roster: frozenset[str] = frozenset()  # the links of the workers that lend,
    roster_at: float = 0.0  # and when those last changed
