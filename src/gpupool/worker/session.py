"""A worker's tasks during one connection to its server: admission, credits and acknowledgements."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.frames import AttemptId, Credit, Events, Standing, Submit, ToWorker
from gpupool.protocol.timing import Timing
from gpupool.transport.link import Link, encode
from gpupool.transport.pieces import PAYLOAD_BYTES, TOKENS
from gpupool.worker.model import Model
from gpupool.worker.outflow import Outflow

BATCHES_ADMITTED = 8  # a model takes this many times the tasks that it can step together
_ENDED_KEPT = 4096


class _Held(NamedTuple):
    model: Model
    outflow: Outflow


class Session:
    def __init__(self, link: Link[ToWorker], models: Mapping[str, Model], timing: Timing) -> None:
        self.link = link
        self._models = models
        self._patience = timing.beats(timing.unread)
        self._held: dict[AttemptId, _Held] = {}
        self._admitted: Counter[str] = Counter()  # held attempts, by model
        self._ended: dict[AttemptId, None] = {}  # oldest first. A `Release` can overtake its `Submit`

    def handle(self, frame: ToWorker) -> None:
        attempt = frame.attempt
        held = self._held.get(attempt)
        if isinstance(frame, Submit):
            if held is None and attempt not in self._ended:
                self._admit(frame)
        elif not isinstance(frame, Credit):
            self._end(attempt)
        elif held:
            self._tell(attempt, "held")
            self._send(held.outflow.grant(frame.limit))
        else:
            self._tell(attempt, "ended" if attempt in self._ended else "unknown")

    def deliver(self, events: list[Event]) -> None:
        """Pass on one step's events, as far as each task's credit goes."""
        due = []
        for event in events:
            if held := self._held.get((event.task, event.attempt)):
                due += held.outflow.add(event)
        self._send(due)

    def beat(self) -> None:
        for attempt in [attempt for attempt, held in self._held.items() if held.outflow.abandoned]:
            self._end(attempt)
        due = []
        for attempt, held in self._held.items():
            if not self.link.is_sending(attempt):  # the wait starts when the link has done its part
                due += held.outflow.beat()
        self._send(due)

    def close(self) -> None:
        for attempt, held in self._held.items():
            held.model.cancel(*attempt)

    def _admit(self, submit: Submit) -> None:
        try:
            model = self._model_with_room(submit.task.model)
            model.submit(submit.task)
        except TaskError as refusal:  # not kept: if this is lost, the server asks again
            self.link.send(encode(Events([Event(*submit.attempt, 0, refusal.failure)])))
        else:
            self._held[submit.attempt] = _Held(model, Outflow(submit.attempt, self._patience))
            self._admitted[model.name] += 1

    def _model_with_room(self, name: str) -> Model:
        model = self._models.get(name)
        if model is None or model.status.info is None:
            raise TaskError("unavailable", "The model is not loaded on its worker. Try again.")
        room = BATCHES_ADMITTED * model.status.info.max_batch
        if self._admitted[name] >= room:
            raise TaskError("overloaded", f"{name} already has {room} requests in hand. Try again.")
        return model

    def _end(self, attempt: AttemptId) -> None:
        if held := self._held.pop(attempt, None):
            held.model.cancel(*attempt)
            self._admitted[held.model.name] -= 1
        self._ended[attempt] = None
        if len(self._ended) > _ENDED_KEPT:
            del self._ended[next(iter(self._ended))]
        self._tell(attempt, "ended")

    def _tell(self, attempt: AttemptId, state: Literal["unknown", "held", "ended"]) -> None:
        self.link.send(encode(Standing(attempt, state)))

    def _send(self, events: list[Event]) -> None:
        """A step travels as one message. A large one is divided by task, so that it holds nobody up."""
        together, apart = [], []
        for event in events:
            attempt = event.task, event.attempt
            if isinstance(event.body, Failed):  # the engine is still at work on a task that has timed out
                self._held[attempt].model.cancel(*attempt)
            if self.link.is_sending(attempt):  # it must not overtake the task's earlier events
                apart.append(event)
            else:
                together.append(event)
        if together:
            message = encode(Events(together))
            if len(message) <= PAYLOAD_BYTES:
                self.link.send(message, TOKENS)
            else:
                apart += together
        for event in apart:
            self.link.send(encode(Events([event])), lane=(event.task, event.attempt))
