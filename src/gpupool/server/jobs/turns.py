"""Decides which queued jobs start next: jobs before batch lines, keys in turn, and each key's by priority."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from gpupool.server.jobs.ledger import Queue

BATCH_TURN = 8  # of this many starts on a model, one goes to a waiting batch line, so that no batch starves

Place = tuple[int, int]  # a job's (-priority, seq): the least goes first
Peek = Callable[[Queue, int], Sequence[Place]]  # the first few of a queue


class Turns:
    def __init__(self) -> None:
        self._clock = 0
        # By queue, so that being served in one region costs a key no turn in another.
        self._last_turn: dict[Queue, int] = {}
        self._streaks = Counter[str]()  # by model: jobs started since a batch line did

    def keep(self, queues: Collection[Queue]) -> None:
        """A queue that is new takes the last place, so emptying one's queue wins no turn."""
        self._clock += 1
        self._last_turn = {queue: self._last_turn.get(queue, self._clock) for queue in queues}

    def choose(self, rooms: Mapping[Queue, int], peek: Peek) -> dict[int, Queue]:
        """The jobs to start, by seq. A model's queues share its room. It peeks only where a turn falls."""
        by_model: defaultdict[str, dict[Queue, int]] = defaultdict(dict)
        for queue, room in rooms.items():
            by_model[queue.model][queue] = room
        return {
            seq: queue for model, shared in by_model.items() for seq, queue in self._fill(model, shared, peek)
        }

    def _fill(self, model: str, rooms: Mapping[Queue, int], peek: Peek) -> Iterator[tuple[int, Queue]]:
        jobs, lines = self._ring(rooms, "job"), self._ring(rooms, "batch")
        heads: dict[Queue, deque[Place]] = {}
        taken = 0
        while jobs or lines:
            ring = lines if lines and (not jobs or self._streaks[model] >= BATCH_TURN - 1) else jobs
            own = [queue for queue in ring.popleft() if taken < rooms[queue]]
            for queue in own:
                if queue not in heads:
                    heads[queue] = deque(peek(queue, rooms[queue] - taken))
            if own := [queue for queue in own if heads[queue]]:
                first = min(own, key=lambda queue: heads[queue][0])
                yield heads[first].popleft()[1], first
                taken += 1
                self._clock += 1
                self._last_turn |= dict.fromkeys(own, self._clock)
                self._streaks[model] = self._streaks[model] + 1 if ring is jobs else 0
                ring.append(own)

    def _ring(self, queues: Collection[Queue], lane: str) -> deque[list[Queue]]:
        """Each key's queues, the key that has waited longest first."""
        by_key: defaultdict[str, list[Queue]] = defaultdict(list)
        for queue in sorted(queues, key=self._last_turn.__getitem__):
            if queue.lane == lane:
                by_key[queue.key_id].append(queue)
        return deque(by_key.values())
