"""The interface between the scheduler's steps and whatever runs them, and its form for one machine."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import torch

from gpupool.runtime.sampler import take_rows
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.step import Step
from gpupool.runtime.tiers.manager import DistributedKVCacheManager
from gpupool.runtime.tiers.moves import Receipt


class Executor(Protocol):
    """Runs steps in the order submitted."""

    @property
    def depth(self) -> int:
        """How many steps may be in flight."""

    def submit(self, step: Step, hidden: torch.Tensor | None = None) -> None:
        """Start a step on its tokens, or on hidden states. It does not wait."""

    def wait(self) -> bool:
        """Block until the oldest step can be collected. False if something else needs the caller first."""

    def collect(self) -> torch.Tensor:
        """The oldest step's logits, float32 [output rows, vocabulary]. A device may still be writing them.

        A step on hidden states gives the last layer's states instead.
        """

    def receipt(self) -> Receipt:
        """In place of `collect`, where the oldest step has no spans and only restores pages."""


def run_shards(shards: Sequence[ModelShard], step: Step, hidden: torch.Tensor | None) -> torch.Tensor:
    if hidden is None:
        hidden, shards = shards[0].forward(step, None), shards[1:]
    for shard in shards:
        if step.layers is None or shard.layers.start in step.layers:
            hidden = shard.forward(step, hidden.to(shard.device))
    return hidden


def read_out(head: ModelShard, states: torch.Tensor, *, logits: bool) -> torch.Tensor:
    """What `collect` gives, from the last layer's states at a step's output rows."""
    if not len(states):
        return torch.empty(0, 0)
    return head.logits(states.to(head.device)) if logits else states


class LocalExecutor:
    """A chain of shards in this process: one, or the card's layers and then those that spilled to RAM."""

    def __init__(
        self, shards: Sequence[ModelShard], depth: int = 1, tiers: DistributedKVCacheManager | None = None
    ) -> None:
        self.depth = depth
        self._shards = shards
        self._tiers = tiers or DistributedKVCacheManager([shard.pool for shard in shards])
        self._receipts: deque[Receipt] = deque()
        # A card works while the caller goes on. A CPU would block it, so there a step runs when collected.
        self._runs_ahead = all(shard.device.type != "cpu" for shard in shards)
        self._started: deque[torch.Tensor] = deque()
        self._deferred: deque[tuple[Step, torch.Tensor | None]] = deque()

    def submit(self, step: Step, hidden: torch.Tensor | None = None) -> None:
        if self._runs_ahead:
            self._started.append(self._run(step, hidden))
        else:
            self._deferred.append((step, hidden))

    def wait(self) -> bool:
        return True

    def collect(self) -> torch.Tensor:
        return self._started.popleft() if self._runs_ahead else self._run(*self._deferred.popleft())

    def receipt(self) -> Receipt:
        self.collect()
        return self._receipts.popleft()

    @torch.inference_mode()
    def _run(self, step: Step, hidden: torch.Tensor | None) -> torch.Tensor:
        if step.moves:
            receipt = self._tiers.move(step.moves)
            if not step.spans:
                self._receipts.append(receipt)
                return torch.empty(0, 0)
        states = take_rows(run_shards(self._shards, step, hidden), step.output_rows)
        return read_out(self._shards[0], states, logits=hidden is None)
