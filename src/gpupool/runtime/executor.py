"""The interface between the scheduler's steps and whatever runs them, and its form for one machine."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import torch

from gpupool.runtime.sampler import take_rows
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.step import Step


class Executor(Protocol):
    """Runs steps in the order submitted."""

    @property
    def depth(self) -> int:
        """How many steps may be in flight."""

    def submit(self, step: Step, hidden: torch.Tensor | None = None) -> None:
        """Start a step on its tokens, or on hidden states. It does not wait."""

    def collect(self) -> torch.Tensor:
        """The oldest step's logits, float32 [output rows, vocabulary]. A device may still be writing them."""


class LocalExecutor:
    """A chain of shards in this process: one, or the card's layers and then those that spilled to RAM."""

    def __init__(self, shards: Sequence[ModelShard], depth: int = 1) -> None:
        self.depth = depth
        self._shards = shards
        # A card works while the caller goes on. A CPU would block it, so there a step runs when collected.
        self._runs_ahead = all(shard.device.type != "cpu" for shard in shards)
        self._started: deque[torch.Tensor] = deque()
        self._deferred: deque[tuple[Step, torch.Tensor | None]] = deque()

    def submit(self, step: Step, hidden: torch.Tensor | None = None) -> None:
        if self._runs_ahead:
            self._started.append(self._run(step, hidden))
        else:
            self._deferred.append((step, hidden))

    def collect(self) -> torch.Tensor:
        return self._started.popleft() if self._runs_ahead else self._run(*self._deferred.popleft())

    @torch.inference_mode()
    def _run(self, step: Step, hidden: torch.Tensor | None) -> torch.Tensor:
        head = self._shards[0]
        states = head.forward(step, hidden)
        for shard in self._shards[1:]:
            states = shard.forward(step, states.to(shard.device))
        if not step.output_rows:
            return torch.empty(0, 0)
        return head.logits(take_rows(states, step.output_rows).to(head.device))
