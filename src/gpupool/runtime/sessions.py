"""Sessions: sequences whose caller brings hidden states, a step at a time, and takes the last layer's."""

import time
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

import torch

from gpupool.errors import GpupoolError
from gpupool.runtime.pages import PagedKVCache, PageTable, pages_for
from gpupool.runtime.request import Progress
from gpupool.runtime.step import Span, Step

IDLE_SECONDS = 600.0


class SessionError(GpupoolError):
    def __init__(self, code: Literal["not_found", "overloaded"], message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class SessionStep:
    """The caller has checked the tensor, and that the step ends within the context."""

    id: int  # among those of requests
    session: Hashable
    position: int  # of the first row. The session is first cut back to it
    hidden: torch.Tensor  # float32 [rows, hidden size], in RAM
    layers: range | None = None  # the same in all of a session's steps
    label: str = ""  # what the logs call it


@dataclass(eq=False)
class _Work:
    step: SessionStep
    table: PageTable
    planned: int = 0  # rows
    results: list[torch.Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class SessionPlan:
    step: Step
    hidden: torch.Tensor
    works: list[_Work]  # one for each span


class Sessions:
    """They share the scheduler's pages. One that is between steps gives up its own when others need them.

    A table has a token, always 0, for each row that it holds or is about to. No page of it is ever shared.
    """

    def __init__(
        self, cache: PagedKVCache, step_rows: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cache = cache
        self._step_rows = step_rows
        self._clock = clock
        self._idle: dict[Hashable, tuple[PageTable, float]] = {}  # and since when. Oldest first
        self._working: dict[Hashable, _Work] = {}

    @property
    def busy(self) -> bool:
        return bool(self._working)

    def add(self, step: SessionStep) -> int | None:
        """Gives the id of the session's unfinished step, if there was one: this takes its place."""
        self._expire()
        name, end = step.session, step.position + len(step.hidden)
        if earlier := self._working.get(name):
            table, held = earlier.table, earlier.step.position + earlier.planned
        else:
            table = self._idle[name][0] if name in self._idle else PageTable(array("i"), "")
            held = len(table.tokens)
        if step.position > held:
            raise SessionError(
                "not_found",
                f"The step starts at position {step.position}, but the session holds {held} rows here: "
                "it may have expired, or moved to another machine. Send its inputs again from position 0.",
            )
        spare = sum(len(other.pages) for other, _ in self._idle.values() if other is not table)
        if pages_for(end) > len(table.pages) + self._cache.available + spare:
            raise SessionError("overloaded", "The model's KV cache has no room for this step now. Try again.")

        self._idle.pop(name, None)
        self._cut(table, step.position)
        table.tokens.frombytes(bytes(table.tokens.itemsize * len(step.hidden)))
        while not self._cache.grow(table):
            self.evict()
        self._working[name] = _Work(step, table)
        return earlier.step.id if earlier else None

    def cancel(self, step_id: int) -> None:
        if work := next((work for work in self._working.values() if work.step.id == step_id), None):
            self._rest(work, work.step.position)

    def close(self, name: Hashable) -> int | None:
        """Gives the id of its unfinished step, if there was one."""
        if work := self._working.get(name):
            self._rest(work, 0)
        if name in self._idle:
            self._cut(self._idle.pop(name)[0], 0)
        return work.step.id if work else None

    def clear(self) -> list[int]:
        """Close all, and give the ids of the unfinished steps."""
        ended = [self.close(name) for name in [*self._working, *self._idle]]
        return [step_id for step_id in ended if step_id is not None]

    def evict(self) -> bool:
        """Close the session that has been idle longest, if any is."""
        if not self._idle:
            return False
        self.close(next(iter(self._idle)))
        return True

    def plan(self) -> SessionPlan | None:
        self._expire()
        works: list[_Work] = []
        spans, inputs, labels, room = [], [], set(), self._step_rows
        for work in self._working.values():
            rows = work.step.hidden[work.planned : work.planned + room]
            if (count := len(rows)) and not (works and works[0].step.layers != work.step.layers):
                start = work.step.position + work.planned
                spans.append(Span(start, count, work.table.pages[: pages_for(start + count)], count))
                inputs.append(rows)
                works.append(work)
                if work.step.label and not work.planned:
                    labels.add(work.step.label)
                work.planned += count
                room -= count
        if not works:
            return None
        return SessionPlan(Step(spans, [], works[0].step.layers, labels=labels), torch.cat(inputs), works)

    def commit(self, plan: SessionPlan, states: torch.Tensor) -> list[Progress]:
        progress = []
        parts = states.cpu().split([span.length for span in plan.step.spans])
        for work, span, part in zip(plan.works, plan.step.spans, parts, strict=True):
            step, end = work.step, span.start + span.length
            if self._working.get(step.session) is not work:
                continue
            work.results.append(part)
            if not part.isfinite().all():
                self._rest(work, step.position)
                progress.append(
                    Progress(step.id, error="The step's result is not finite. Send smaller values.")
                )
            elif end == step.position + len(step.hidden):
                self._rest(work, end)
                progress.append(Progress(step.id, states=torch.cat(work.results)))
        return progress

    def _rest(self, work: _Work, length: int) -> None:
        del self._working[work.step.session]
        self._cut(work.table, length)
        if length:  # so each idle session holds a page, which bounds their number
            self._idle[work.step.session] = work.table, self._clock()

    def _cut(self, table: PageTable, length: int) -> None:
        self._cache.truncate(table, length)
        table.drop_tokens(length)

    def _expire(self) -> None:
        while self._idle and self._clock() - next(iter(self._idle.values()))[1] > IDLE_SECONDS:
            self.evict()
