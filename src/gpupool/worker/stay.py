"""A model's stay in memory: what it asks for, what it is loaded with, and when it must go."""

import asyncio
from dataclasses import dataclass
from typing import Any

from gpupool.worker.model import Model
from gpupool.worker.placement import Claim, Share, Space, Tenant

_PAGED = ("llm", "vision")
_POOL_APPETITE = 0.5  # the rest is left for the next model that the admin adds, which then restarts nothing


@dataclass
class Stay:
    model: Model
    share: Share | None  # None: it is the only model, and sizes itself
    task: asyncio.Task[None]
    patience: float  # seconds for which it waits, once loaded, for the request that asked for it
    leave_by: float | None = None
    why: str = ""

    @property
    def leaving(self) -> bool:
        return self.leave_by is not None or bool(self.task.cancelling()) or self.task.done()

    def notice(self, leave_by: float, why: str) -> None:
        self.leave_by, self.why = leave_by, why

    def why_go(self, now: float) -> str | None:
        """The reason, if it has been idle too long, or has been told to leave and may now."""
        model = self.model
        if self.task.cancelling():
            return None
        if self.leave_by is not None:
            return self.why if now >= self.leave_by or not model.work.lanes["live"] else None
        limit = model.keys.get("idle_unload_seconds")
        if not limit or model.kept or model.status.state == "loading" or model.work.lanes.total():
            return None
        return (
            f"after {limit:g} idle seconds"
            if now - model.worked_at >= limit and not self._awaited(now)
            else None
        )

    def tenant(self, now: float, kept: bool) -> Tenant:
        """A stage cannot tell whose work it does, so all of a part's counts as live."""
        model = self.model
        model.note_use()
        return Tenant(
            self.share or Share(0, 0),
            leaving=self.leaving,
            arriving=self._awaited(now) or model.status.state == "loading",
            busy=bool(model.work.lanes.total()),
            loaded=now - model.loaded_at,
            used=now - model.worked_at,
            used_live=now - (model.worked_at if model.status.layers else model.used_live_at),
            keeps=claim_of(model).bytes if kept else None,
        )

    def _awaited(self, now: float) -> bool:
        """Whether the request that asked for it has yet to come."""
        model = self.model
        return model.used_at < model.loaded_at > now - self.patience


def claim_of(model: Model, guess: int = 0) -> Claim:
    """`guess` is the bytes of one that has not been fetched, unless the server has said."""
    assigned, need = model.status.assigned, model.need
    size = max(need.bytes if need else 0, (assigned and assigned.bytes) or (0 if need else guess))
    appetite = (_POOL_APPETITE if assigned else 1) if model.kind in _PAGED else 0
    return Claim(size, assigned.card if assigned else None, appetite)


def load_keys(model: Model, share: Share | None, space: Space | None) -> dict[str, Any]:
    keys = dict(model.keys)
    if model.need and model.need.folder:
        keys |= {"model_id": model.need.folder, "revision": None}
    if model.need and model.need.draft_folder:
        keys |= {"draft_model_id": model.need.draft_folder}
    if model.status.assigned:
        keys["alias"] = model.name  # as the engine's errors will call it
    if share and space:
        keys["device_id"] = share.card
        # Any other engine takes just its weights, and has to know its share only if they must spill.
        if space.greedy and share.bytes and (model.kind in _PAGED or share.bytes < claim_of(model).bytes):
            keys["max_memory_gb"] = share.bytes / 2**30
    return keys


def cancel(task: asyncio.Task[Any]) -> None:
    if not task.cancelling():  # a second cancel would cut short the wait for its process to end
        task.cancel()
