"""Layers that are loaded, with their pages, and the runners that can be built on them."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from gpupool.modelspec.spec import ModelSpec
from gpupool.runtime.executor import Executor, LocalExecutor
from gpupool.runtime.paged_runner import PagedRunner
from gpupool.runtime.pages import PagedKVCache
from gpupool.runtime.runner import RunnerInfo
from gpupool.runtime.scheduler import Scheduler
from gpupool.runtime.sessions import Sessions
from gpupool.runtime.shard import ModelShard
from gpupool.runtime.step import PAGE_SIZE


@dataclass(frozen=True)
class PagedModel:
    info: RunnerInfo
    spec: ModelSpec
    shards: list[ModelShard]  # in layer order: one, or the card's and then those that spilled to RAM
    pages: int
    step_rows: int
    threads: int  # torch's own, on the thread that steps
    prefix_cache: bool
    resources: ExitStack

    @property
    def layers(self) -> range:
        return range(self.shards[0].layers.start, self.shards[-1].layers.stop)

    def alone(self) -> PagedRunner:
        """The runner of a whole model. Closing it frees the memory."""
        executor = LocalExecutor(self.shards)
        return self._runner(executor, self.pages, self.info.max_batch, self.resources)

    def lead(self, executor: Executor, pages: int, max_batch: int) -> PagedRunner:
        """A runner within the limits of those that hold the other layers. The model outlasts it."""
        return self._runner(
            executor, min(pages, self.pages), min(max_batch, self.info.max_batch), ExitStack()
        )

    def close(self) -> None:
        self.shards.clear()
        self.resources.close()

    def _runner(self, executor: Executor, pages: int, max_batch: int, resources: ExitStack) -> PagedRunner:
        info = replace(self.info, context=min(self.info.context, pages * PAGE_SIZE), max_batch=max_batch)
        cache = PagedKVCache(pages, self.prefix_cache)
        scheduler = Scheduler(cache, max_batch, self.step_rows, executor.depth)
        return PagedRunner(
            info, scheduler, Sessions(cache, self.step_rows), executor, self.threads, resources
        )
