"""Layers that are loaded, with their pages, and the runners that can be built on them."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from gpupool.modelspec.spec import ModelSpec
from gpupool.modelspec.steps import ring_step_rows
from gpupool.runtime.executor import Executor, LocalExecutor
from gpupool.runtime.options import DraftTokens
from gpupool.runtime.paged_runner import PagedRunner
from gpupool.runtime.pages import PagedKVCache
from gpupool.runtime.runner import RunnerInfo
from gpupool.runtime.scheduler import Scheduler
from gpupool.runtime.sessions import Sessions
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.speculation.draft_model import DraftModel
from gpupool.runtime.speculation.speculator import Speculator
from gpupool.runtime.step import PAGE_SIZE
from gpupool.runtime.tiers.manager import DistributedKVCacheManager
from gpupool.runtime.tiers.moves import MOST_WANTED
from gpupool.runtime.tiers.restorer import Restorer

_RESTORE_BYTES = 64 << 20  # in a step, over all layers, so that streams go on beside a long restore


@dataclass(frozen=True)
class PagedModel:
    info: RunnerInfo
    spec: ModelSpec
    shards: list[ModelShard]  # in layer order: one, or the card's and then those that spilled to RAM
    pages: int
    tiers: DistributedKVCacheManager
    step_rows: int
    threads: int  # torch's own, on the thread that steps
    prefix_cache: bool
    resources: ExitStack
    draft_tokens: DraftTokens = 0
    draft: "PagedModel | None" = None  # `resources` close it

    @property
    def layers(self) -> range:
        return range(self.shards[0].layers.start, self.shards[-1].layers.stop)

    @property
    def bytes(self) -> int:
        """Of its weights and pages."""
        pages = sum(shard.pool[layer].nbytes for shard in self.shards for layer in shard.layers)
        return self.spec.weight_bytes(self.layers) + pages

    def alone(self) -> PagedRunner:
        """The runner of a whole model. Closing it frees the memory."""
        return self._runner(
            self.info, LocalExecutor(self.shards, tiers=self.tiers), self.pages, self.resources
        )

    def lead(self, executor: Executor, pages: int, max_batch: int, bounds: tuple[int, ...]) -> PagedRunner:
        """A runner within the limits of those that hold the other layers. The model outlasts it."""
        own, pages = self.info, min(pages, self.pages)
        context, max_batch = min(own.context, pages * PAGE_SIZE), min(own.max_batch, max_batch)
        info = replace(own, context=context, max_batch=max_batch, bounds=bounds)
        step_rows = min(self.step_rows, ring_step_rows(executor.depth, own.hidden_size))
        return replace(self, step_rows=step_rows)._runner(info, executor, pages, ExitStack())

    def close(self) -> None:
        self.shards.clear()
        self.resources.close()

    def _runner(self, info: RunnerInfo, executor: Executor, pages: int, resources: ExitStack) -> PagedRunner:
        cache = PagedKVCache(pages, self.prefix_cache)
        step_pages = _RESTORE_BYTES * len(self.layers) // (self.tiers.page_bytes * self.spec.layers)
        restorer = Restorer(cache, self.tiers, min(max(step_pages, 1), MOST_WANTED), executor.depth)
        scheduler = Scheduler(cache, info.max_batch, self.step_rows, executor.depth, restorer)
        sessions = Sessions(cache, self.step_rows)
        speculator = self._speculator(scheduler)
        return PagedRunner(info, scheduler, sessions, speculator, executor, self.threads, resources)

    def _speculator(self, scheduler: Scheduler) -> Speculator:
        model = None
        if draft := self.draft:
            cache = PagedKVCache(draft.pages, self.prefix_cache)
            model = DraftModel(LocalExecutor(draft.shards), cache, draft.info, self.info.vocabulary)
        graphs = self.shards[0].device.type == "cuda"
        return Speculator(scheduler, self.draft_tokens, model, chunk=self.step_rows // 4, graphs=graphs)
