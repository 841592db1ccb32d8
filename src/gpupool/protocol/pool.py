"""What the admin sees of the pool.

`GET /api/v1/workers` gives a list of `WorkerView`, and `GET /api/v1/queue` a list of `RegionQueue`.
"""

from typing import Literal

from msgspec import Struct

from gpupool.protocol.assignments import Download
from gpupool.protocol.frames import Hardware
from gpupool.protocol.media import ModelType
from gpupool.protocol.rings import BlockRange


class EngineView(Struct, frozen=True):
    """A loaded model. Its speeds are None until a task has measured them."""

    model: str
    alias: str | None
    device: str
    kernels: Literal["tuned", "plain"]
    context: int
    spilled_bytes: int
    running_tasks: int
    tokens_per_second: float | None  # of one answer that has the engine to itself
    prefill_tokens_per_second: float | None
    type: ModelType = "llm"
    layers: BlockRange | None = None  # None: the whole model


class FailedModel(Struct, frozen=True):
    model: str
    problem: str | None


class WorkerView(Struct, frozen=True):
    id: str
    name: str
    status: Literal["online", "paused", "draining", "offline"]
    region: str
    guest: bool
    reason: str | None = None  # why it does not lend
    country: str | None = None
    city: str | None = None
    hardware: Hardware | None = None
    running_tasks: int = 0
    seats: int | None = None  # the owner's limit on tasks at once
    loaded_models: list[str] = []
    loading_models: list[str] = []
    idle_models: list[str] = []  # a request would load them
    failed_models: list[FailedModel] = []
    engines: list[EngineView] = []
    downloads: dict[str, Download] = {}  # by model
    lent_bytes: int | None = None  # memory for the pool's models. None: it names its own


class LaneCounts(Struct, frozen=True):
    live: int = 0
    job: int = 0
    batch: int = 0


class RegionQueue(Struct, frozen=True):
    """A running task counts in its worker's region, and a waiting one in the region that it prefers."""

    region: str | None  # None: the waiting tasks that prefer no region
    workers: int  # that lend now
    running: LaneCounts
    waiting: LaneCounts  # a queued job counts in a region only if it may not leave it
    longest_wait_seconds: float
