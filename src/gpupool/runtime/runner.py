"""The interface through which an engine drives a loaded model."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from gpupool.runtime.request import Progress, Request

OUT_OF_MEMORY = "The device ran out of memory. Close other programs that use it, or lower gpu.max_memory_gb."


@dataclass(frozen=True)
class RunnerInfo:
    device: str
    kernels: Literal["tuned", "plain"]
    dtype: str  # of the stored weights
    context: int  # tokens: the most that the model, the settings and the KV pool all allow
    vocabulary: int
    max_batch: int
    paged: bool  # False on the whole-model fall-back, which has no batching and no prefix cache
    spilled_bytes: int = 0
    quantization: str | None = None
    hidden_size: int = 0  # of a paged model
    bounds: tuple[int, ...] = (0,)  # of a paged model: the layers where machines' ranges begin and end


@dataclass(frozen=True)
class RunnerStats:
    running: int = 0
    waiting: int = 0
    pages: int = 0
    pages_in_use: int = 0
    pages_touched: int = 0  # ever handed out: the rest take no RAM
    cache_hits: int = 0  # prompt tokens found in the prefix cache
    ram_hits: int = 0  # of those, the ones that came back from RAM
    disk_hits: int = 0
    cache_misses: int = 0  # prompt tokens computed
    preemptions: int = 0
    tiers: dict[str, int] = field(default_factory=dict)  # this machine's, from their manager
    drafted_tokens: int = 0  # that steps have checked
    accepted_tokens: int = 0
    draft_acceptance: float | None = None  # their ratio


class Runner(Protocol):
    """One thread makes every call but `info` and `stats`.

    Its loop is: add and cancel, `launch`, handle the last step's progress while the device works, `collect`.
    """

    @property
    def info(self) -> RunnerInfo: ...

    @property
    def stats(self) -> RunnerStats: ...

    @property
    def busy(self) -> bool:
        """Whether `launch` and `collect` have anything left to do."""

    def add(self, request: Request) -> None: ...

    def cancel(self, request_id: int) -> None:
        """Drop a request, also in mid-step: it makes no more progress. An unknown id is ignored."""

    def launch(self) -> None:
        """Start as many steps as the executor takes, without waiting for any."""

    def collect(self) -> list[Progress]:
        """Wait for the oldest step, or a part of that time. A request has an item for each new token."""

    def close(self) -> None: ...
