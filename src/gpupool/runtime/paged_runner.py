"""Joins the scheduler, an executor and the sampler into a batching `Runner`."""

from collections import deque
from collections.abc import Hashable
from contextlib import ExitStack

import torch

from gpupool.runtime.device import memory_errors
from gpupool.runtime.executor import Executor
from gpupool.runtime.request import Progress, Request
from gpupool.runtime.runner import OUT_OF_MEMORY, RunnerInfo, RunnerStats
from gpupool.runtime.sampler import score
from gpupool.runtime.scheduler import Plan, Scheduler
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.sessions import SessionPlan, Sessions, SessionStep
from gpupool.runtime.speculation.speculator import Speculator
from gpupool.runtime.tiers.moves import Tier
from gpupool.runtime.tiers.restorer import RestorePlan, Restorer

_AnyPlan = Plan | SessionPlan | RestorePlan


class PagedRunner:
    def __init__(
        self,
        info: RunnerInfo,
        scheduler: Scheduler,
        sessions: Sessions,
        speculator: Speculator,
        executor: Executor,
        threads: int,
        resources: ExitStack,
    ) -> None:
        """`threads` are torch's own, on the thread that steps. Closing the runner closes `resources`."""
        self.info = info
        self._scheduler = scheduler
        self._sessions = sessions
        self._speculator = speculator
        scheduler.reclaim = sessions.evict
        self._restorer = scheduler.restorer
        # They take turns.
        self._planners: deque[Scheduler | Sessions | Restorer] = deque((scheduler, sessions, self._restorer))
        self._executor = executor
        self._threads = threads
        self._resources = resources
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: deque[_AnyPlan] = deque()
        self._failures: list[Progress] = []

    @property
    def stats(self) -> RunnerStats:
        scheduler, accepted, drafted = self._scheduler, self._speculator.accepted, self._speculator.drafted
        return RunnerStats(
            running=scheduler.running,
            waiting=scheduler.waiting,
            pages=scheduler.cache.pages,
            pages_in_use=scheduler.cache.pages - scheduler.cache.available,
            pages_touched=scheduler.cache.touched,
            cache_hits=scheduler.cache_hits,
            ram_hits=self._restorer.hits[Tier.RAM],
            disk_hits=self._restorer.hits[Tier.DISK],
            cache_misses=scheduler.cache_misses,
            preemptions=scheduler.preemptions,
            tiers=tiers.get_stats() if (tiers := self._restorer.tiers) else {},
            drafted_tokens=drafted,
            accepted_tokens=accepted,
            draft_acceptance=accepted / drafted if drafted else None,
        )

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._sessions.busy or self._in_flight or self._failures)

    def add(self, request: Request) -> None:
        self._sequences[request.id] = Sequence(request)
        self._scheduler.add(self._sequences[request.id])

    def add_step(self, step: SessionStep) -> None:
        """Its progress has `states`. Raises `SessionError`, and then changes nothing."""
        if (replaced := self._sessions.add(step)) is not None:
            self._failures.append(Progress(replaced, error="A later step of the session took its place."))

    def close_session(self, name: Hashable) -> None:
        if (ended := self._sessions.close(name)) is not None:
            self._failures.append(Progress(ended, error="The session was closed."))

    def cancel(self, request_id: int) -> None:
        self._sessions.cancel(request_id)
        self._failures = [failure for failure in self._failures if failure.id != request_id]
        if sequence := self._sequences.pop(request_id, None):
            self._scheduler.remove(sequence)
            self._speculator.forget(sequence)

    def launch(self) -> None:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        while len(self._in_flight) < self._executor.depth and (plan := self._plan()):
            try:
                with memory_errors():
                    if isinstance(plan, Plan):
                        self._speculator.extend(plan)
                    step = self._restorer.launching(plan.step, alone=not self._in_flight)
                    self._executor.submit(step, plan.hidden if isinstance(plan, SessionPlan) else None)
            except torch.OutOfMemoryError:
                self._fail(plan)
                return
            self._in_flight.append(plan)

    def collect(self) -> list[Progress]:
        progress = []
        if self._in_flight and not self._use_wait() and self._executor.wait():
            plan = self._in_flight.popleft()
            try:
                with memory_errors():
                    if isinstance(plan, RestorePlan):
                        self._restorer.commit(plan, self._executor.receipt())
                    elif isinstance(plan, SessionPlan):
                        progress = self._sessions.commit(plan, self._executor.collect())
                    else:
                        progress = self._commit(plan, self._executor.collect())
                self._restorer.collected(plan.step)
            except torch.OutOfMemoryError:
                self._fail(plan)
        failures, self._failures = self._failures, []
        return progress + failures

    def close(self) -> None:
        del self._executor
        self._speculator.drafter = None
        self._resources.close()

    def _plan(self) -> _AnyPlan | None:
        for _ in range(len(self._planners)):
            self._planners.rotate()
            if plan := self._planners[0].plan():
                return plan
        return None

    def _use_wait(self) -> bool:
        """A ring's head has nothing else to do while its only step is away."""
        plan = self._in_flight[0]
        alone = len(self._in_flight) == 1 < self._executor.depth
        return alone and isinstance(plan, Plan) and self._speculator.use_wait(plan)

    @torch.inference_mode()
    def _commit(self, plan: Plan, logits: torch.Tensor) -> list[Progress]:
        rows, sampled, end_row = [], [], 0
        for sequence, span in zip(plan.sequences, plan.step.spans, strict=True):
            first_row, end_row = end_row, end_row + span.outputs
            if not span.outputs or not self._is_live(sequence):
                continue
            drafted = len(plan.drafts.get(sequence, ()))
            end = span.start + span.length - drafted
            if known := sequence.tokens[end + drafted - span.outputs + 1 : end + 1].tolist():
                counts = [sequence.request.logprobs or 0] * len(known)
                sequence.prompt_scores += score(logits[first_row : first_row + len(known)], known, counts)
            if end == len(sequence.tokens):
                rows.append(end_row - drafted - 1)
                sampled.append(sequence)
        if not sampled:
            return []
        progress = self._speculator.verify(plan, logits, rows, sampled)
        for item in progress:
            if item.error:  # a spoilt page would fail every later request with the same prefix
                self._scheduler.cache.unshare(self._sequences[item.id].table)
            if item.finish or item.error:
                self.cancel(item.id)
        return progress

    def _fail(self, plan: _AnyPlan) -> None:
        """End the requests of a step that did not finish, and of those in flight, which share its pages."""
        for failed in (plan, *self._in_flight):
            for sequence in filter(self._is_live, failed.sequences if isinstance(failed, Plan) else ()):
                self.cancel(sequence.request.id)
                self._failures.append(Progress(sequence.request.id, error=OUT_OF_MEMORY))
        self._failures += [Progress(step, error=OUT_OF_MEMORY) for step in self._sessions.clear()]
        self._scheduler.restart()

    def _is_live(self, sequence: Sequence) -> bool:
        return self._sequences.get(sequence.request.id) is sequence
