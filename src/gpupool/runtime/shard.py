"""The interface of a range of a model's layers, loaded on one device."""

from abc import ABC, abstractmethod
from typing import Literal

import torch

from gpupool.runtime.kv_pool import KVCachePool
from gpupool.runtime.step import Step


class ModelShard(ABC):
    """One whose range starts at 0 is the head: it also holds the embedding, final norm and output layer."""

    layers: range
    device: torch.device
    kernels: Literal["tuned", "plain"]
    pool: KVCachePool

    def attach(self, pool: KVCachePool) -> None:
        """Give the shard its pages, before the first step."""
        self.pool = pool

    @abstractmethod
    def forward(self, step: Step, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """Run the layers on `hidden`, or on the step's embedded tokens. Both are float32 [rows, hidden size].

        `hidden` is left as it is, and the result belongs to the caller.
        """

    @abstractmethod
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The last layer's states, [rows, hidden size], to float32 [rows, vocabulary]. On the head only."""
