"""Engines in one process, joined into rings by queues that a test can tamper with."""

import itertools
import threading
from contextlib import contextmanager
from queue import SimpleQueue

from gpupool.engines import LLMEngine
from gpupool.protocol.rings import HOP_BYTES, Member, Ring
from gpupool.protocol.rings import is_step as is_step
from gpupool.protocol.timing import Timing
from tests.engines.scripted import PATIENCE
from tests.engines.tiny import PIECES, sentencepiece
from tests.runtime.tiny import VARIANTS, save_tiny

PATIENT = Timing(beat=0.05, silence=PATIENCE)
_epochs = itertools.count(1)


def save_model(folder, variant="llama", **settings):
    model_type, own = VARIANTS[variant]
    save_tiny(
        folder, model_type, own | {"vocab_size": len(PIECES), "max_position_embeddings": 1024} | settings
    )
    sentencepiece().save_pretrained(folder)
    return folder


@contextmanager
def loaded(folder, layers=None, timing=PATIENT, **keys):
    """Unless `keys` ask for drafts, a step gives one token, so that a test can count steps."""
    engine = LLMEngine({"model_id": str(folder), "layers": layers, "threads": 1, "draft_tokens": 0} | keys)
    engine.timing = timing
    engine.load_model()
    try:
        yield engine
    finally:
        engine.unload_model()


class Circle:
    """Member `i` is called `w{i}`. `tamper(sender, hop)` gives the hops to deliver in place of one."""

    def __init__(self, *engines, parts=None, workers=None):
        self.engines, self.head = engines, engines[0]
        self.tamper = lambda sender, hop: [hop]
        self.reports = []
        self._changed = threading.Condition()
        self._hops = SimpleQueue()
        parts = parts or [engine.describe().part for engine in engines]
        workers = workers or [f"w{index}" for index in range(len(engines))]
        members = tuple(
            Member(name, name, False, part, None) for name, part in zip(workers, parts, strict=True)
        )
        self.ring = Ring(next(_epochs), members, b"secret")

    def __enter__(self):
        self._carrier = threading.Thread(target=self._carry)
        self._carrier.start()
        for index, engine in enumerate(self.engines):
            engine.join(self.ring, index, lambda hop, index=index: self._hops.put((index, hop)), self._hear)
        self._first("closed", "broken")
        return self

    def __exit__(self, *_):
        for engine in self.engines:
            engine.leave()
        self._hops.put(None)
        self._carrier.join()

    def broken(self):
        return self._first("broken")

    @property
    def whole(self):
        return {report.state for report in self.reports} == {"joining", "closed"}

    def _first(self, *states):
        with self._changed:
            found = self._changed.wait_for(lambda: [r for r in self.reports if r.state in states], PATIENCE)
        return found[0]

    def _hear(self, report):
        assert report.epoch == self.ring.epoch
        with self._changed:
            self.reports.append(report)
            self._changed.notify_all()

    def _carry(self):
        while item := self._hops.get():
            sender, hop = item
            assert len(hop) <= HOP_BYTES
            for each in self.tamper(sender, hop):
                self.engines[(sender + 1) % len(self.engines)].receive(each)
