"""The order in which waiting tasks get seats, and how many may wait. No I/O."""

from bisect import insort
from collections import Counter
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar, get_args

from gpupool.protocol.events import TaskError
from gpupool.protocol.lanes import Lane
from gpupool.server.dispatch.demand import Demand, Needs

MAX_WAITING = 2048  # in each lane
KEY_SHARE = 512  # of them
OVERDUE = 8  # seats that the lane above may take in a row, while a lane waits
_RETRY_AFTER = 5.0
LANES: tuple[Lane, ...] = get_args(Lane)


class Waiter(Protocol):
    @property
    def demand(self) -> Demand: ...

    @property
    def returning(self) -> bool:
        """It has had its turn, and lost its seat through no fault of its own."""


W = TypeVar("W", bound=Waiter)


class _Line(Generic[W]):
    """One lane. A key or a user that is served goes to the end of its dict."""

    def __init__(self) -> None:
        self.returning: dict[W, None] = {}
        self.keys: dict[str, dict[str | None, list[W]]] = {}
        self.counts: Counter[str] = Counter()  # by key
        self.size = 0
        self.passed_over = 0

    def __iter__(self) -> Iterator[W]:
        yield from self.returning
        for users in self.keys.values():
            for waiters in sorted(users.values(), key=lambda each: _urgency(each[0])):
                yield from waiters


def _urgency(waiter: Waiter) -> int:
    return -waiter.demand.priority


class FairQueue(Generic[W]):
    """Lane by lane: first the tasks that return, then keys in turn, and within a key its users in turn."""

    def __init__(self) -> None:
        self._lines: dict[Lane, _Line[W]] = {lane: _Line() for lane in LANES}
        self.needs: Counter[Needs] = Counter()  # of those that wait

    def __iter__(self) -> Iterator[W]:
        for lane in self.lanes():
            yield from self._lines[lane]

    def waiting(self, lane: Lane) -> Iterator[W]:
        return iter(self._lines[lane])

    def lanes(self) -> list[Lane]:
        """Those that have waiters, in order. One that is overdue moves up one place, so that none starves."""
        order = list(LANES)
        if self._lines["job"].passed_over >= OVERDUE:
            order = ["job", "live", "batch"]
        elif self._lines["batch"].passed_over >= OVERDUE:
            order = ["live", "batch", "job"]
        return [lane for lane in order if self._lines[lane].size]

    def add(self, waiter: W) -> None:
        """Raises `TaskError` if there is no room. There always is for a task that returns."""
        demand = waiter.demand
        line = self._lines[demand.needs.lane]
        if waiter.returning:
            line.returning[waiter] = None
        elif line.counts[demand.key] >= KEY_SHARE:
            message = f"This key already has {KEY_SHARE} requests waiting for a machine. Send fewer at once."
            raise TaskError("rate_limited", message, retry_after=_RETRY_AFTER)
        elif line.size >= MAX_WAITING:
            message = f"The pool is full: {MAX_WAITING} requests already wait for a machine. Try again later."
            raise TaskError("overloaded", message, retry_after=_RETRY_AFTER)
        else:
            insort(line.keys.setdefault(demand.key, {}).setdefault(demand.user, []), waiter, key=_urgency)
        line.counts[demand.key] += 1
        line.size += 1
        self.needs[demand.needs] += 1

    def serve(self, waiter: W) -> None:
        """Remove one that got a seat, which spends its lane's, its key's and its user's turn."""
        demand = waiter.demand
        lane = demand.needs.lane
        line = self._lines[lane]
        line.passed_over = 0
        for below in LANES[LANES.index(lane) + 1 :][:1]:
            self._lines[below].passed_over += bool(self._lines[below].size)
        if not waiter.returning:
            users = line.keys[demand.key] = line.keys.pop(demand.key)
            users[demand.user] = users.pop(demand.user)
        self.remove(waiter)

    def remove(self, waiter: W) -> None:
        demand = waiter.demand
        line = self._lines[demand.needs.lane]
        if waiter.returning:
            del line.returning[waiter]
        else:
            users = line.keys[demand.key]
            users[demand.user].remove(waiter)
            if not users[demand.user]:
                del users[demand.user]
            if not users:
                del line.keys[demand.key]
        line.counts[demand.key] -= 1
        if not line.counts[demand.key]:
            del line.counts[demand.key]
        self.needs[demand.needs] -= 1
        if not self.needs[demand.needs]:
            del self.needs[demand.needs]
        line.size -= 1
        if not line.size:
            line.passed_over = 0
