"""Which workers a model is kept off for now, since they failed to load it or broke its ring. No I/O."""

from collections.abc import Iterator

from gpupool.server.models.rings import fault
from gpupool.server.models.state import Bar, Bars, Memory, Snapshot

_FAILED_SILENCES = (
    8  # a first failure to load bars for this many times `Timing.silence`, a broken ring for one
)
_DOUBLINGS = 6  # each further strike doubles that, this often at most
_GRUDGE = 3600.0  # seconds after a bar has ended for which its strikes count
_LONGEST_REASON = 1000


def review(snapshot: Snapshot, memory: Memory, now: float) -> Bars:
    """The bars that still count, ended ones too, and a new one for each new fault."""
    added = {model.name: model.added_at for model in snapshot.models}
    boots = {worker.worker: worker.status.boot for worker in snapshot.workers.values()}
    bars = {
        (worker, name): bar
        for (worker, name), bar in memory.bars.items()
        if now < bar.until + _GRUDGE and boots.get(worker, bar.boot) == bar.boot
        if added.get(name) == bar.added_at
    }
    for worker, name, reason, in_ring in _faults(snapshot, memory):
        earlier = bars.get((worker, name))
        if earlier is None or earlier.until <= now:
            strikes = earlier.strikes + 1 if earlier else 1
            silences = (1 if in_ring else _FAILED_SILENCES) * 2 ** min(strikes - 1, _DOUBLINGS)
            until, mild = now + silences * snapshot.timing.silence, in_ring and strikes == 1
            reason = reason[:_LONGEST_REASON].rstrip(". ")
            bars[worker, name] = Bar(reason, until, strikes, mild, boots[worker], added.get(name))
    return bars


def in_force(bars: Bars, now: float) -> Bars:
    return {key: bar for key, bar in bars.items() if now < bar.until}


def _faults(snapshot: Snapshot, memory: Memory) -> Iterator[tuple[str, str, str, bool]]:
    """Each one's worker, model and reason, and whether it struck in a ring."""
    for worker in snapshot.workers.values():
        sent = memory.sent.get(worker.link)
        if sent and sent.id == worker.status.assign:  # else it may speak of options that have changed
            for model in worker.status.models:
                if model.assigned and model.state == "failed":
                    what = "it has no access to the model" if model.denied else "it failed to load the model"
                    yield worker.worker, model.model.casefold(), f"{what}: {model.problem}", False
    for formed in memory.rings:
        report = fault(formed, snapshot.workers)
        if report and report.suspect is not None and 0 <= report.suspect < len(formed.models):
            worker_id, name = formed.ring.members[report.suspect].worker, formed.models[report.suspect]
            yield worker_id, name.casefold(), f"it broke its ring: {report.problem}", True
