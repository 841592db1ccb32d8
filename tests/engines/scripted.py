"""A runner that says what a test tells it to, and a sink that gathers an engine's events."""

import itertools
import threading

from gpupool.protocol.events import Output
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Sampling, TextPrompt, TokenPrompt
from gpupool.runtime.request import Progress, TokenScore
from gpupool.runtime.runner import RunnerInfo, RunnerStats
from tests.engines.tiny import ID, PIECES

CONTEXT = 64
VOCABULARY = len(PIECES) + 8  # padded, as many models' are
PATIENCE = 120  # seconds


class ScriptedRunner:
    """Every answer is `script`, then "x" for ever. After `hold`, each step waits for `gate`."""

    def __init__(self, dtype="float32", context=CONTEXT):
        self.info = RunnerInfo("cpu", "plain", dtype, context, VOCABULARY, 8, True)
        self.stats = RunnerStats()
        self.script = ()
        self.tokens_per_step = 1
        self.fault = lambda request: None  # may raise, or give a Progress to use instead
        self.changed = threading.Condition()
        self.requests, self.live, self.calls = [], {}, []
        self.gate = None
        self._step = []
        self.closed = False

    def hold(self):
        self.gate = threading.Semaphore(0)

    def free(self):
        gate, self.gate = self.gate, None
        if gate:
            gate.release()

    def wait_until(self, condition):
        with self.changed:
            assert self.changed.wait_for(condition, PATIENCE)

    @property
    def busy(self):
        return bool(self.live)

    def add(self, request):
        self.requests.append(request)
        self.live[request.id] = (request, len(request.generated))
        self._note("add")

    def cancel(self, request_id):
        self.live.pop(request_id, None)
        self._note("cancel")

    def launch(self):
        self._step = list(self.live)
        self._note("launch")

    def collect(self):
        self._note("collect")
        if self._step and (gate := self.gate):
            assert gate.acquire(timeout=PATIENCE)
        return [self._advance(request_id) for request_id in self._step if request_id in self.live]

    def close(self):
        self.closed = True

    def _note(self, call):
        with self.changed:
            self.calls.append(call)
            self.changed.notify_all()

    def _advance(self, request_id):
        request, done = self.live.pop(request_id)
        if progress := self.fault(request):
            return progress
        script = itertools.chain(self.script, itertools.repeat(ID["x"]))
        end = min(done + self.tokens_per_step, request.max_tokens)
        tokens = tuple(itertools.islice(script, done, end))
        finish = (
            "stop" if request.stop_tokens & set(tokens) else "length" if end == request.max_tokens else None
        )
        if not finish:
            self.live[request_id] = (request, end)
        scores = prompt_scores = ()
        if request.logprobs is not None:
            scores = tuple(TokenScore(-0.5, ((token, -0.5),)[: request.logprobs]) for token in tokens)
        if request.score_prompt and not done:
            prompt_scores = tuple(TokenScore(-float(at), ()) for at in range(1, len(request.prompt)))
        return Progress(request_id, tokens, scores, prompt_scores, cached=1, finish=finish)


class Sink:
    def __init__(self):
        self.calls = []
        self._changed = threading.Condition()

    def __call__(self, events):
        with self._changed:
            self.calls.append(list(events))
            self._changed.notify_all()

    def events(self, task):
        everything = itertools.chain(*self.calls)
        return [event for event in everything if (event.task, event.attempt) == (task.id, task.attempt)]

    def wait_until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, PATIENCE)

    def answer(self, task):
        self.wait_until(lambda: any(event.final for event in self.events(task)))
        return Answer(self.events(task))


class Answer:
    """A task's events, checked against the rules that hold for all."""

    def __init__(self, events):
        assert [event.index for event in events] == list(range(len(events)))
        assert [event.final for event in events] == [False] * (len(events) - 1) + [True]
        self.accepted, self.last = events[0].body, events[-1].body
        self.deltas = [d for event in events if isinstance(event.body, Output) for d in event.body.deltas]
        self.texts = [delta.text for delta in self.deltas]
        self.text = "".join(self.texts)
        self.tokens = tuple(token for delta in self.deltas for token in delta.tokens)
        self.logprobs = [entry for delta in self.deltas for entry in delta.logprobs]
        self.finish = self.deltas[-1].finish if self.deltas else None


_task_ids = itertools.count()


def chat(text):
    return ChatPrompt((Message("user", text),))


def make_task(*prompts, **fields):
    """A prompt is text, ids or a `ChatPrompt`. The fields are the task's or its sampling's."""
    sampling = {key: fields.pop(key) for key in list(fields) if key in Sampling.__struct_fields__}
    kinds = {str: TextPrompt, tuple: TokenPrompt}
    typed = tuple(kinds[type(each)](each) if type(each) in kinds else each for each in prompts or ("Hello",))
    fields = {"id": f"task{next(_task_ids)}", "model": "any", "sampling": Sampling(**sampling), **fields}
    return GenerateTask(prompts=typed, **fields)


def run(engine, *prompts, **fields):
    task, sink = make_task(*prompts, **fields), Sink()
    engine.submit(task, sink)
    return sink.answer(task)


def resume(engine, whole, cut, *, chat=False, **fields):
    """Go on from the first `cut` tokens of an answer, with only what `Accepted` said."""
    accepted = whole.accepted
    generated = {0: whole.tokens[:cut]}
    prompts = [TokenPrompt(ids, chat) for ids in accepted.prompts]
    return run(engine, *prompts, sampling=accepted.sampling, attempt=1, generated=generated, **fields)
