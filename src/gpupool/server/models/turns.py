"""Which of the pool's models should be in memory now, and which comes first where not all fit. No I/O."""

from collections.abc import Mapping

from gpupool.protocol.lanes import LIVE_USE
from gpupool.server.models.entry import PoolModel
from gpupool.server.models.state import Snapshot, Use, Wake

IDLE = 900.0  # seconds without a task, after which a split model is unloaded
TURN = 30.0  # seconds for which a model in use keeps its memory from another that is as urgent


def dismissed(model: PoolModel, wake: Wake | None, snapshot: Snapshot, now: float) -> bool:
    """The admin has unloaded it, its tasks have ended, and none has asked for it since."""
    unloaded = model.unloaded_at is not None and (wake is None or wake.since < model.unloaded_at)
    return unloaded and not snapshot.in_use(model.name, now)


def recalled(model: PoolModel, wake: Wake | None) -> bool:
    """The admin had unloaded it, and a task has brought it back."""
    return model.unloaded_at is not None and wake is not None and wake.since >= model.unloaded_at


def wanted(snapshot: Snapshot, awake: Mapping[str, Wake], now: float) -> list[PoolModel]:
    """Those that should be loaded, in the order in which they get memory."""
    ranks: dict[str, tuple[int, int, float]] = {}
    for model in snapshot.models:
        wake, use = awake.get(model.name), snapshot.uses.get(model.name, Use())
        used_at = max(use.at, model.added_at, wake.since if wake else 0.0)
        if dismissed(model, wake, snapshot, now):
            continue
        live = now - use.live_at < LIVE_USE
        if model.keep_loaded:
            ranks[model.name] = 0, not wake, model.added_at
        elif snapshot.in_use(model.name, now):
            place = 1 if wake is None else 0 if now - wake.turn_from < TURN else 2
            ranks[model.name] = 1 if live else 3, place, wake.since if wake else 0.0
        elif wake and live:
            ranks[model.name] = 2, 0, -used_at
        elif now - used_at < IDLE:
            ranks[model.name] = 4, not wake, -used_at
    return sorted((each for each in snapshot.models if each.name in ranks), key=lambda each: ranks[each.name])
