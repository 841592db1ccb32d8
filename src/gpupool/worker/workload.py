"""The tasks of one run of an engine: which are inside it, which wait, and whether it progresses. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import get_args

from gpupool.protocol.events import Accepted, Event, Failed, Output
from gpupool.protocol.frames import Submit
from gpupool.protocol.lanes import Lane
from gpupool.protocol.tasks import GenerateTask, Task
from gpupool.protocol.timing import Timing
from gpupool.worker.pipe import Cancel, Command
from gpupool.worker.watchdog import Watchdog, effort

URGENCY: tuple[Lane, ...] = get_args(Lane)  # the most urgent first

_CRASHED = Failed("engine_crashed", "The engine stopped in the middle of the request. It is being restarted.")
_RESTARTING = Failed("interrupted", "The engine is being restarted.")
_TURN_OVER = Failed("interrupted", "The request made way for another, which cannot share the engine with it.")


def turn_seconds(timing: Timing) -> float:
    """How long running work may hold up a task that needs it gone: well within what a request waits."""
    return timing.load_wait / 4


@dataclass
class _Entry:
    task: Task
    events: int = 0
    tokens: int = 0  # about how many the engine would have to prefill, were it preempted now


class Workload:
    """Invariant: an `alone` task inside is the only one. Tasks wait, in order, only because of those."""

    def __init__(
        self, send: Callable[[Command], None], deliver: Callable[[list[Event]], None], timing: Timing
    ) -> None:
        self.lanes: Counter[Lane] = Counter()  # the tasks, inside or waiting
        self.finished_any = False
        self._send = send
        self._deliver = deliver
        self._inside: dict[str, _Entry] = {}
        self._waiting: dict[str, _Entry] = {}
        self._turn_beats = timing.beats(turn_seconds(timing))
        self._held_up_beats = 0
        self._watchdog = Watchdog(timing)

    def add(self, task: Task) -> None:
        self._waiting[task.id] = _Entry(task, tokens=effort(task))
        self.lanes[task.lane] += 1
        self._admit()

    def cancel(self, task_id: str) -> None:
        self._withdraw(task_id)
        self._admit()

    def interrupt(self, task_id: str, failure: Failed) -> None:
        self._end([task_id], failure)
        self._admit()

    def close(self, failure: Failed) -> None:
        """End every task."""
        self._end([*self._waiting, *self._inside], failure)

    def crashed(self) -> None:
        """Only those that were inside can be to blame."""
        self._end(list(self._waiting), _RESTARTING)
        self.close(_CRASHED)

    def hear(self, events: list[Event]) -> None:
        """Pass on what the engine reports of one step."""
        wanted, was_alone = [], self._has_loner()
        for event in events:
            if isinstance(event.body, Output):
                self._watchdog.reset()
            entry = self._inside.get(event.task)
            if entry is None or entry.task.attempt != event.attempt:
                continue  # it was in the pipe when its task was cancelled
            wanted.append(event)
            entry.events += 1
            if isinstance(event.body, Accepted) and isinstance(entry.task, GenerateTask):
                entry.tokens = max(map(len, event.body.prompts), default=0)
                entry.tokens += max(map(len, entry.task.generated.values()), default=0)
            elif isinstance(event.body, Output):
                entry.tokens += max(event.body.token_counts().values(), default=0)
                self.finished_any |= event.body.last
            if event.final:
                self._forget(event.task)
        self._deliver(wanted)
        if was_alone and not self._inside:
            self._let_urgent_pass()
        self._admit()

    def beat(self) -> bool:
        """Whether the engine is stuck."""
        self._held_up_beats = self._held_up_beats + 1 if self._waiting else 0
        if self._held_up_beats > self._turn_beats:
            # Only those that have got somewhere: otherwise a long prefill would start again for ever.
            self._end([name for name, entry in self._inside.items() if entry.events > 1], _TURN_OVER)
            self._admit()
        return self._watchdog.beat([entry.tokens for entry in self._inside.values()])

    def _admit(self) -> None:
        while self._waiting and not self._has_loner():
            task = next(iter(self._waiting.values())).task
            if task.alone and self._inside:  # the engine may hold hours of batch lines, so they go at once
                lines = [name for name, entry in self._inside.items() if entry.task.lane == "batch"]
                self._end(lines, _TURN_OVER)
                if self._inside:
                    return
            self._enter(task)

    def _let_urgent_pass(self) -> None:
        """Between two lone tasks, so that a chat need not wait for every suspect of a batch."""
        tasks = [entry.task for entry in self._waiting.values()]
        for task in tasks:
            if not task.alone and URGENCY.index(task.lane) < URGENCY.index(tasks[0].lane):
                self._enter(task)

    def _enter(self, task: Task) -> None:
        self._inside[task.id] = self._waiting.pop(task.id)
        self._held_up_beats = 0
        self._send(Submit(task))

    def _has_loner(self) -> bool:
        return len(self._inside) == 1 and next(iter(self._inside.values())).task.alone

    def _end(self, task_ids: Iterable[str], failure: Failed) -> None:
        entries = [entry for task_id in task_ids if (entry := self._withdraw(task_id))]
        if entries:
            self._deliver([Event(each.task.id, each.task.attempt, each.events, failure) for each in entries])

    def _withdraw(self, task_id: str) -> _Entry | None:
        if task_id in self._inside:
            self._send(Cancel(task_id))
        entry = self._forget(task_id)
        if entry and entry.task.lane != "batch" and self.lanes.total() == self.lanes["batch"]:
            self._watchdog.reset()  # the batch lines were set aside for it, so their time starts only now
        return entry

    def _forget(self, task_id: str) -> _Entry | None:
        if entry := self._inside.pop(task_id, None) or self._waiting.pop(task_id, None):
            self.lanes[entry.task.lane] -= 1
        return entry
