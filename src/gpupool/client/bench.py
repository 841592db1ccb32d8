"""The standard workloads, against any OpenAI-compatible server."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from statistics import mean, median

from gpupool.client.endpoint import BrokenOff, Endpoint, EndpointError, Message, Usage
from gpupool.client.prompts import random_words

PROMPT_TOKENS = 125
AT_ONCE = 16
SINGLE_TOKENS, BATCH_TOKENS, PREFIX_TOKENS = 128, 64, 32
SHARED_WORDS, QUESTION_WORDS = 500, 8
_PROMPT_TOLERANCE = 0.1
_EXTENSIONS = ("ignore_eos", "speculation")
_TRIES = 6  # of a round


@dataclass(frozen=True)
class Workload:
    work: str
    unit: str
    higher_is_better: bool = True


WORKLOADS = {
    "single": Workload(f"one request: {PROMPT_TOKENS} tokens in, {SINGLE_TOKENS} out", "tokens/s"),
    "first_token": Workload("the same request", "ms", higher_is_better=False),
    "batch": Workload(f"{AT_ONCE} at once: {PROMPT_TOKENS} in, {BATCH_TOKENS} out", "tokens/s"),
    "prefix": Workload(
        f"{AT_ONCE} at once: {SHARED_WORDS} shared words in, {PREFIX_TOKENS} out", "requests/s"
    ),
}


@dataclass(frozen=True)
class Figure:
    median: float | None  # None: it could not be measured, and a note says why
    unit: str
    rounds: list[float]


@dataclass(frozen=True)
class Report:
    url: str
    model: str
    figures: dict[str, Figure]
    notes: list[str]  # whatever makes a figure less than comparable


@dataclass(frozen=True)
class _Reply:
    sent: float
    token_times: list[float]  # when each piece of text arrived
    finished: float
    usage: Usage


def run_workloads(
    endpoint: Endpoint, model: str, *, rounds: int = 3, announce: Callable[[str], None] = lambda step: None
) -> Report:
    bench = Bench(endpoint, model)
    bench.fit_prompts()
    announce("warming up")
    bench.warm_up()
    for name, measure in (("single", bench.single), ("batch", bench.batch), ("prefix", bench.prefix)):
        for index in range(rounds):
            announce(f"{name}, round {index + 1} of {rounds}")
            bench.complete(name, measure)
    return bench.report()


class Bench:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model
        self._options: dict[str, object] = {
            "temperature": 0,
            "ignore_eos": True,
            "speculation": False,  # A small model repeats itself, so drafts would flatter it.
            "stream_options": {"include_usage": True},
        }
        self._words = 0  # that make a prompt of PROMPT_TOKENS, with the chat template
        self._broken: Counter[str] = Counter()
        self.samples: dict[str, list[float]] = {name: [] for name in WORKLOADS}
        self._usage: dict[str, list[Usage]] = {"single": [], "batch": [], "prefix": []}

    def complete(self, name: str, measure: Callable[[], None]) -> None:
        """Ollama breaks off an answer that repeats one token, so that round is run anew."""
        for _ in range(_TRIES - 1):
            try:
                return measure()
            except BrokenOff:
                self._broken[name] += 1
        return measure()

    def fit_prompts(self) -> None:
        few, many = 20, 100
        short = self._first_request(_prompt(few))
        long = self._request(_prompt(many), 1)
        # Only the server has the tokenizer and the template, so two lengths give the line between them.
        per_word = max((long.usage.prompt_tokens - short.usage.prompt_tokens) / (many - few), 1)
        self._words = max(round(few + (PROMPT_TOKENS - short.usage.prompt_tokens) / per_word), 1)

    def warm_up(self) -> None:
        self._together([_prompt(self._words) for _ in range(AT_ONCE)], 8)

    def single(self) -> None:
        reply = self._request(_prompt(self._words), SINGLE_TOKENS)
        self._usage["single"].append(reply.usage)
        if reply.token_times:
            self.samples["first_token"].append((reply.token_times[0] - reply.sent) * 1000)
        if len(reply.token_times) > 1:
            after_first = reply.finished - reply.token_times[0]
            self.samples["single"].append((reply.usage.completion_tokens - 1) / after_first)

    def batch(self) -> None:
        usage, seconds = self._together([_prompt(self._words) for _ in range(AT_ONCE)], BATCH_TOKENS)
        self._usage["batch"] += usage
        self.samples["batch"].append(sum(each.completion_tokens for each in usage) / seconds)

    def prefix(self) -> None:
        shared = [Message(role="system", content=random_words(SHARED_WORDS))]
        self._request(shared + _prompt(QUESTION_WORDS), 1)
        prompts = [shared + _prompt(QUESTION_WORDS) for _ in range(AT_ONCE)]
        usage, seconds = self._together(prompts, PREFIX_TOKENS)
        self._usage["prefix"] += usage
        self.samples["prefix"].append(AT_ONCE / seconds)

    def report(self) -> Report:
        figures = {
            name: Figure(median(samples) if samples else None, WORKLOADS[name].unit, samples)
            for name, samples in self.samples.items()
        }
        return Report(str(self._endpoint.url), self._model, figures, self._notes())

    def _notes(self) -> list[str]:
        notes = [
            f"{name}: the server broke off {count} round(s), which were run anew"
            for name, count in self._broken.items()
        ]
        for name, asked in (("single", SINGLE_TOKENS), ("batch", BATCH_TOKENS), ("prefix", PREFIX_TOKENS)):
            lengths = [usage.completion_tokens for usage in self._usage[name]]
            if min(lengths, default=asked) < asked:
                notes.append(
                    f"{name}: the server does not honour ignore_eos, so answers averaged "
                    f"{mean(lengths):.1f} tokens instead of {asked}"
                )
            if max(lengths, default=asked) > asked:
                notes.append(f"{name}: the server does not honour max_tokens, and sent up to {max(lengths)}")
        prompts = [usage.prompt_tokens for usage in self._usage["single"] + self._usage["batch"]]
        prompt = mean(prompts or [PROMPT_TOKENS])
        if abs(prompt - PROMPT_TOKENS) > PROMPT_TOKENS * _PROMPT_TOLERANCE:
            notes.append(f"single and batch: prompts averaged {prompt:.0f} tokens instead of {PROMPT_TOKENS}")
        shared = min((usage.prompt_tokens for usage in self._usage["prefix"]), default=SHARED_WORDS)
        if shared < SHARED_WORDS:
            notes.append(f"prefix: the server counted only {shared} prompt tokens for {SHARED_WORDS} words")
        if len(self.samples["single"]) < len(self._usage["single"]):
            notes.append("single: an answer that did not arrive in several pieces gave no speed")
        return notes

    def _first_request(self, messages: list[Message]) -> _Reply:
        """Drops each extension that the server refuses by name."""
        while True:
            try:
                return self._request(messages, 1)
            except EndpointError as error:
                refused = [name for name in _EXTENSIONS if name in self._options and name in str(error)]
                if not refused:
                    raise
                del self._options[refused[0]]

    def _together(self, prompts: Sequence[list[Message]], max_tokens: int) -> tuple[list[Usage], float]:
        # Unlike an executor's, this pool's threads do not hold up the exit after Ctrl-C.
        with ThreadPool(len(prompts)) as pool:
            asked = pool.map_async(partial(self._request, max_tokens=max_tokens), prompts, chunksize=1)
            # An endless wait would sleep through a Ctrl-C that comes just before it, or to another thread.
            while not asked.ready():
                asked.wait(0.5)
        replies = asked.get()
        seconds = max(reply.finished for reply in replies) - min(reply.sent for reply in replies)
        return [reply.usage for reply in replies], seconds

    def _request(self, messages: list[Message], max_tokens: int) -> _Reply:
        token_times = []
        usage = None
        sent = finished = time.perf_counter()
        for piece in self._endpoint.chat(self._model, messages, max_tokens=max_tokens, **self._options):
            now = time.perf_counter()
            if piece.text or piece.reasoning:
                token_times.append(now)
            if piece.finish_reason:
                finished = now
            usage = piece.usage or usage
        if usage is None:
            raise EndpointError(
                f"{self._endpoint.url} sent no `usage`, so tokens cannot be counted: "
                "use a server that honours stream_options.include_usage"
            )
        return _Reply(sent, token_times, finished, usage)


def _prompt(words: int) -> list[Message]:
    return [Message(role="user", content=random_words(words))]
