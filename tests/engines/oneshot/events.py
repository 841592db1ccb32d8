"""Following a one-shot task in an engine."""

import uuid
from queue import SimpleQueue


class Watched:
    """A task that has been submitted. `fields` are those of its kind, beside the id and the model."""

    def __init__(self, engine, kind, *values, **fields):
        self.task = kind(*values, **{"id": uuid.uuid4().hex, "model": "M"} | fields)
        self.arrivals = SimpleQueue()
        self.events = []
        engine.submit(self.task, self.arrivals.put)

    def end(self):
        """Its result, or its `Failed`."""
        while not (self.events and self.events[-1].final):
            self.events += self.arrivals.get(timeout=120)
        assert [event.index for event in self.events] == list(range(len(self.events)))
        return getattr(body := self.events[-1].body, "result", body)
