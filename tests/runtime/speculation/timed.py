"""Scripted models on a clock of their own, so that a draft's length can be checked against any costs."""

import random
from collections import deque
from dataclasses import dataclass

import torch

from gpupool.runtime.pages import PagedKVCache
from gpupool.runtime.request import Request
from gpupool.runtime.runner import RunnerInfo
from gpupool.runtime.scheduler import Scheduler
from gpupool.runtime.sequence import Sequence
from gpupool.runtime.speculation.draft_model import DraftModel
from gpupool.runtime.speculation.speculator import Speculator

VOCABULARY = 1000


@dataclass(frozen=True)
class Machine:
    """Seconds."""

    least: float  # of a step, in which it reads the weights
    row: float
    link: float = 0.0  # during which the head is idle
    graphs: bool = False

    def seconds(self, rows):
        return max(self.least, self.row * rows)


class Scripted:
    """An executor whose model says `say(a sequence's first token, position)`."""

    def __init__(self, race, machine, say):
        self._race, self._machine, self._say = race, machine, say
        self._firsts, self._steps = {}, deque()

    def submit(self, step):
        self._steps.append(step)
        self._race.now += self._machine.seconds(len(step.tokens)) * self._race.noise.uniform(0.9, 1.1)

    def collect(self):
        step, said = self._steps.popleft(), []
        for span, row in zip(step.spans, step.layout.spans[:, 0], strict=True):
            if span.start == 0:
                self._firsts[span.pages[0]] = step.tokens[row]
            end = span.start + span.length
            said += [self._say(self._firsts[span.pages[0]], at + 1) for at in range(end - span.outputs, end)]
        logits = torch.zeros(len(said), VOCABULARY)
        logits[range(len(said)), said] = 20
        return logits


class Race:
    def __init__(self, machine, text, length="auto", draft=None):
        """`text(first token, position)` gives every token. `draft` is a machine and such a function."""
        self.now, self.noise, self.spans = 0.0, random.Random(0), []
        self._machine, self._text = machine, text
        self._executor = Scripted(self, machine, text)
        self._scheduler = Scheduler(PagedKVCache(2000, share=False), 64, 256)
        info = RunnerInfo("cpu", "plain", "float32", 8192, VOCABULARY, 1, True)
        self.model = draft and DraftModel(Scripted(self, *draft), PagedKVCache(512, False), info, VOCABULARY)
        self.speculator = Speculator(
            self._scheduler, length, self.model, graphs=machine.graphs, clock=lambda: self.now
        )

    def run(self, prompt, answer, *, rounds=1, batch=1, **fields):
        """Gives the seconds that it took. `spans` then holds the lengths in each decoding step."""
        start, self.spans = self.now, []
        for first in range(0, rounds * batch, batch):
            live = set()
            for name in range(first, first + batch):
                tokens = [name, *(self._text(name, at) for at in range(1, prompt))]
                live.add(sequence := Sequence(Request(name, tokens, answer, **fields)))
                self._scheduler.add(sequence)
            while live:
                self._step(live)
        return self.now - start

    def _step(self, live):
        plan = self._scheduler.plan()
        decoding = all(span.length == 1 for span in plan.step.spans)
        self.speculator.extend(plan)
        if decoding:
            self.spans.append([span.length for span in plan.step.spans])
        self._executor.submit(plan.step)
        back = self.now + self._machine.link
        while self._machine.link and self.speculator.use_wait(plan):
            pass
        self.now = max(self.now, back)
        rows, sequences, row = [], [], 0
        for sequence, span in zip(plan.sequences, plan.step.spans, strict=True):
            if span.outputs:
                rows.append(row)
                sequences.append(sequence)
            row += span.outputs
        logits = self._executor.collect()
        if sequences:
            self.speculator.verify(plan, logits, rows, sequences)
        for sequence in sequences:
            assert sequence.tokens[-1] == self._text(sequence.request.id, len(sequence.tokens) - 1)
            if not sequence.room:
                live.remove(sequence)
                self._scheduler.remove(sequence)
                self.speculator.forget(sequence)
