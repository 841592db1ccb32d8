"""The terms on which a task is dispatched, and what dispatch can tell of them beforehand."""

from dataclasses import dataclass

from gpupool.protocol.lanes import Lane


@dataclass(frozen=True)
class Terms:
    lane: Lane = "live"
    priority: int = 0  # higher first, among one key's tasks in a lane
    cross_region: bool = True  # False: only workers in the caller's region
    worker: str | None = None  # the id of the only worker that may take it


@dataclass(frozen=True)
class Outlook:
    room: int  # how many more such tasks could start now, or once an idle model has loaded
    reason: str | None = None  # why there is no room, in words
    hopeful: bool = False  # there is room, or there will be without anybody's help


LIVE = Terms()
