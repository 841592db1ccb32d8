"""The thread that steps a runner, and turns its progress into each task's events."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from gpupool.engines.base import EventSink
from gpupool.engines.failures import UNLOADED, breakdown, failure_of
from gpupool.engines.native.admission import admit
from gpupool.engines.native.choice import Choice
from gpupool.engines.native.hidden import admit_step, start_step, step_output
from gpupool.engines.native.model import TextModel
from gpupool.protocol.events import Accepted, Delta, Event, Failed, Output, TaskError
from gpupool.protocol.media import HiddenTask
from gpupool.protocol.tasks import GenerateTask
from gpupool.runtime.request import Progress
from gpupool.runtime.runner import Runner
from gpupool.runtime.sessions import SessionStep

log = logging.getLogger(__name__)

_TOKENIZING_THREADS = 32  # started as needed, so that long prompts hold up no short one


@dataclass(eq=False)
class _Run:
    """One attempt at a task."""

    task: GenerateTask | HiddenTask
    sink: EventSink
    cancelled: bool = False  # the only field that other threads write
    next_index: int = 0
    unfinished: dict[int, Choice] = field(default_factory=dict)  # by request id
    step: int | None = None  # the request id of a session's step


def prepare(task: GenerateTask, model: TextModel) -> tuple[Accepted, list[Choice]]:
    """An engine whose prompts hold more than text wraps this."""
    accepted = admit(task, model)
    return accepted, [Choice(index, task, accepted, model) for index in range(len(task.prompts) * task.n)]


class StepLoop:
    """Owns the runner. Other threads reach it through the inbox, so every event comes from one thread."""

    def __init__(
        self,
        runner: Runner,
        model: TextModel,
        on_exit: Callable[[], None],
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """`wake` ends the runner's wait for a step, where that may be long."""
        self.error: BaseException | None = None  # what killed the loop
        self.runner = runner
        self.model = model
        self.prepare: Callable[[GenerateTask, TextModel], tuple[Accepted, list[Choice]]] = prepare
        self._on_exit = on_exit
        self._wake = wake
        self._lock = threading.Lock()  # guards the next two
        self._runs: dict[str, _Run] = {}  # by task id, from `submit` to the final event
        self._refusal: Failed | None = None  # once set, the loop ends and takes no more tasks
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._owners: dict[int, _Run] = {}  # by request id
        self._outbox: list[tuple[_Run, Event]] = []
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, thread_name_prefix="tokenize")
        self._thread = threading.Thread(target=self._main, name="step", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End every task and close the runner, after the step in flight."""
        self.end(UNLOADED)
        self._thread.join()

    def end(self, failure: Failed) -> None:
        """The same, with this as each task's last event, and without waiting."""
        with self._lock:
            self._refusal = self._refusal or failure
        self._post(lambda: None)

    def submit(self, task: GenerateTask | HiddenTask, sink: EventSink) -> None:
        self.cancel(task.id)
        with self._lock:
            if (refusal := self._refusal) is None:
                run = self._runs[task.id] = _Run(task, sink)
                self._tokenizing.submit(self._prepare, run)
                return
        sink([Event(task.id, task.attempt, 0, refusal)])

    def cancel(self, task_id: str) -> None:
        with self._lock:
            run = self._runs.pop(task_id, None)
        if run is not None:
            run.cancelled = True
            self._post(partial(self._retire, run))

    def _post(self, call: Callable[[], object]) -> None:
        self._inbox.put(call)
        self._wake()

    def _prepare(self, run: _Run) -> None:
        """Runs beside the loop: tokenising and replaying take time in proportion to the text."""
        if run.cancelled:
            return
        try:
            if isinstance(task := run.task, HiddenTask):
                self._post(partial(self._begin_step, run, task, admit_step(task, self.runner.info)))
            else:
                self._post(partial(self._begin, run, *self.prepare(task, self.model)))
        except Exception as error:  # noqa: BLE001 (it becomes the task's last event)
            self._post(partial(self._emit, run, failure_of(error)))

    def _main(self) -> None:
        try:
            self._step_until_stopped()
        except BaseException as error:
            log.exception("The engine's step loop died")
            self.error = error
        with self._lock:
            if self.error is not None:
                self._refusal = breakdown(self.error)
            refusal, runs = self._refusal, list(self._runs.values())
        assert refusal is not None
        try:
            for run in runs:
                run.unfinished.clear()  # a broken runner can take no cancels, and closing needs none
                run.step = None
                self._emit(run, refusal)
            self._deliver()
            self._tokenizing.shutdown(cancel_futures=True)
            self.runner.close()
        finally:
            self._on_exit()

    def _step_until_stopped(self) -> None:
        runner = self.runner
        progress: list[Progress] = []
        while self._refusal is None:
            if not progress and not runner.busy:
                self._inbox.get()()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            runner.launch()
            self._advance(progress)
            self._deliver()
            progress = runner.collect()

    def _begin(self, run: _Run, accepted: Accepted, choices: list[Choice]) -> None:
        if run.cancelled:
            return
        self._emit(run, accepted)
        with self._contained(run):
            for choice in choices:
                if not choice.finish:
                    run.unfinished[choice.request.id] = choice
                    self._owners[choice.request.id] = run
                    self.runner.add(choice.request)
            if ended := tuple(Delta(each.index, finish=each.finish) for each in choices if each.finish):
                self._emit(run, Output(ended, last=not run.unfinished))

    def _begin_step(self, run: _Run, task: HiddenTask, step: SessionStep | None) -> None:
        if run.cancelled:
            return
        with self._contained(run):
            start_step(self.runner, task, step)
            self._emit(run, Accepted(fingerprint=self.model.fingerprint))
            if step is None:
                self._emit(run, step_output(None, self.runner.info))
            else:
                run.step, self._owners[step.id] = step.id, run

    def _advance(self, progress: list[Progress]) -> None:
        by_run: dict[_Run, list[Progress]] = defaultdict(list)
        for item in progress:
            if run := self._owners.get(item.id):
                by_run[run].append(item)
        for run, items in by_run.items():
            with self._contained(run):
                if (states := items[0].states) is not None:
                    self._emit(run, step_output(states, self.runner.info))
                elif deltas := tuple(delta for item in items for delta in self._advance_choice(run, item)):
                    self._emit(run, Output(deltas, last=not run.unfinished))

    def _advance_choice(self, run: _Run, progress: Progress) -> list[Delta]:
        if progress.id not in run.unfinished and progress.id != run.step:
            return []  # a stop string ended it, earlier in the same draft
        if progress.error is not None:
            raise TaskError("engine_error", progress.error)
        choice = run.unfinished[progress.id]
        deltas = choice.advance(progress)
        if choice.finish:
            self._release(run, progress.id)  # only we know of a stop string
        return deltas

    @contextmanager
    def _contained(self, run: _Run) -> Iterator[None]:
        """A fault inside ends this task and no other."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self._emit(run, failure_of(error))

    def _emit(self, run: _Run, body: Accepted | Output | Failed) -> None:
        event = Event(run.task.id, run.task.attempt, run.next_index, body)
        run.next_index += 1
        self._outbox.append((run, event))
        if event.final:
            self._retire(run)

    def _retire(self, run: _Run) -> None:
        with self._lock:
            if self._runs.get(run.task.id) is run:
                del self._runs[run.task.id]
        for request_id in list(run.unfinished):
            self._release(run, request_id)
        if (step := run.step) is not None:
            run.step = None
            del self._owners[step]
            self.runner.cancel(step)

    def _release(self, run: _Run, request_id: int) -> None:
        del run.unfinished[request_id], self._owners[request_id]
        self.runner.cancel(request_id)

    def _deliver(self) -> None:
        by_sink: dict[EventSink, list[tuple[_Run, Event]]] = defaultdict(list)
        outbox, self._outbox = self._outbox, []
        for run, event in outbox:
            if not run.cancelled:
                by_sink[run.sink].append((run, event))
        for sink, entries in by_sink.items():
            try:
                sink([event for _, event in entries])
            except Exception:
                log.exception("Events could not be delivered, so their tasks are cancelled")
                for run, _ in entries:
                    self._retire(run)
