"""Ways to break the product on purpose, which the checker must notice.

A replica or an engine applies, as it starts, those that the file `sabotage` in the run's folder names.
"""

import subprocess
from pathlib import Path


def repeat():
    """A recovery forgets the last token that the client was given."""
    from msgspec.structs import replace

    from gpupool.server.dispatch.delivered import Delivered

    def resumed(self, sound=Delivered.resumed):
        task = sound(self)
        return replace(task, generated={choice: ids[:-1] for choice, ids in task.generated.items()})

    Delivered.resumed = resumed


def stop():
    """A lost worker passes for the end of the answer."""
    from gpupool.protocol.events import Delta, Output
    from gpupool.server.dispatch.attempt import Attempt, AttemptLost

    async def take(self, sound=Attempt.take):
        try:
            return await sound(self)
        except AttemptLost:
            if not self.received:
                raise
            return Output((Delta(0, finish="stop"),), last=True)

    Attempt.take = take


def give_up():
    """No answer is tried again."""
    from gpupool.server.dispatch import stream

    stream._PASSING = frozenset()


def forget():
    """The jobs of a dead replica are never queued again."""
    from gpupool.server.jobs import ledger

    ledger.reap = lambda *_: False


def pages():
    """A task that is cancelled keeps a page."""
    from gpupool.engines.native.loop import StepLoop

    def retire(self, run, sound=StepLoop._retire):
        for request in run.unfinished:
            if (sequence := self.runner._sequences.get(request)) and sequence.table.pages:
                sequence.table.pages.pop()
        sound(self, run)

    StepLoop._retire = retire


def processes():
    """An engine starts a process that outlives it."""
    subprocess.Popen(["sleep", "3600"], start_new_session=True, stdin=subprocess.DEVNULL)


IN_REPLICAS = {each.__name__: each for each in (repeat, stop, give_up, forget)}
IN_ENGINES = {each.__name__: each for each in (pages, processes)}
FILE = "sabotage"


def apply(ways):
    for name in Path("..", FILE).read_text().split():
        if name in ways:
            ways[name]()
