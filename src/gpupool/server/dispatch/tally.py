"""What the tasks of one server add up to, as Prometheus metrics, and each one's lines in the log."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram

from gpupool.host.logs import trace
from gpupool.protocol.events import Failed, Output
from gpupool.protocol.tasks import GenerateTask, Task
from gpupool.server.dispatch.attempt import Attempt

# Bounds of buckets, in seconds.
_WAITS = (0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.25, 0.4, 0.6, 1, 1.5, 2.5, 4, 6, 10, 20, 40, 60, 120)
_GAPS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_LIVES = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800)


class Tally:
    """A `model` label is a name that a worker serves, never one that only a client has said."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ("model", "lane", *labels), "gpupool", registry=registry)

        def histogram(name: str, meaning: str, bounds: tuple[float, ...]) -> Histogram:
            return Histogram(name, meaning, ("model", "lane"), "gpupool", registry=registry, buckets=bounds)

        self.tasks = counter("tasks_total", "Tasks that have ended.", "outcome")
        self.recoveries = counter("recoveries_total", "Answers that went on after losing their engine.")
        self.prompt_tokens = counter("prompt_tokens_total", "Tokens in the prompts of accepted tasks.")
        self.generated_tokens = counter("generated_tokens_total", "Tokens passed on, as they come.")
        self.cache_queries = counter("prefix_cache_queries_total", "Prompt tokens of completed answers.")
        self.cache_hits = counter("prefix_cache_hits_total", "Those of them that a prefix cache held.")
        self.queue_wait = histogram("queue_wait_seconds", "From dispatch to a worker's acceptance.", _WAITS)
        self.first_token = histogram("first_token_seconds", "From dispatch to the first token.", _WAITS)
        self.token_gap = histogram("token_gap_seconds", "Between an answer's deliveries of tokens.", _GAPS)
        self.duration = histogram("task_seconds", "From dispatch to the end, of completed tasks.", _LIVES)


class Course:
    """One task's way, from dispatch to its end."""

    def __init__(self, tally: Tally, task: Task) -> None:
        self._tally = tally
        self._task = task
        self._labels: tuple[str, str] = "", task.lane
        self._began = time.monotonic()
        self._first: float | None = None  # seconds to the first token
        self._latest = 0.0  # when tokens last came
        self._tokens = self._recoveries = 0
        self._cached: dict[int, int] = {}  # by prompt: the least that any of its choices found
        self._completed = False

    def accepted(self, attempt: Attempt) -> None:
        tally = self._tally
        self._labels = labels = attempt.task.model, self._task.lane
        self._count_tokens = tally.generated_tokens.labels(*labels).inc
        self._note_gap = tally.token_gap.labels(*labels).observe
        tally.recoveries.labels(*labels)  # from 0, or a rate would miss the first
        tally.queue_wait.labels(*labels).observe(waited := time.monotonic() - self._began)
        self._trace("task.accepted", route=attempt.route, seconds=round(waited, 4))

    def recovered(self, attempt: Attempt, cause: Failed) -> None:
        self._recoveries += 1
        self._tally.recoveries.labels(*self._labels).inc()
        self._trace("task.recovered", route=attempt.route, cause=cause.code)

    def passed_on(self, output: Output) -> None:
        count = 0
        for delta in output.deltas:
            count += len(delta.tokens)
            if delta.finish and isinstance(self._task, GenerateTask):
                prompt = delta.choice // self._task.n
                self._cached[prompt] = min(self._cached.get(prompt, delta.cached), delta.cached)
        if count:
            now = time.monotonic()
            if self._first is None:
                self._first = now - self._began
                self._tally.first_token.labels(*self._labels).observe(self._first)
            else:
                self._note_gap(now - self._latest)
            self._latest = now
            self._tokens += count
            self._count_tokens(count)
        self._completed = output.last

    def ended(self, prompt_tokens: int, failure: Failed | None) -> None:
        tally, labels, seconds = self._tally, self._labels, time.monotonic() - self._began
        outcome = failure.code if failure else "completed" if self._completed else "cancelled"
        cached = min(max(sum(self._cached.values()), 0), prompt_tokens)  # a worker may claim any number
        tally.tasks.labels(*labels, outcome).inc()
        if prompt_tokens:
            tally.prompt_tokens.labels(*labels).inc(prompt_tokens)
        if self._completed:
            tally.duration.labels(*labels).observe(seconds)
        if self._completed and self._cached:
            tally.cache_queries.labels(*labels).inc(prompt_tokens)
            tally.cache_hits.labels(*labels).inc(cached)
        self._trace(
            "task.ended",
            outcome=outcome,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached,
            generated_tokens=self._tokens,
            recoveries=self._recoveries,
            first_token_seconds=self._first and round(self._first, 4),
            seconds=round(seconds, 4),
        )

    def _trace(self, event: str, **fields: object) -> None:
        model, lane = self._labels
        trace(event, self._task.request_id, task_id=self._task.id, model=model, lane=lane, **fields)
