"""Gives each task a seat on a worker: at once, or when its turn in the queue comes, or else an error."""

import asyncio
from dataclasses import dataclass, field

from gpupool.protocol.events import Failed, TaskError
from gpupool.protocol.frames import Load
from gpupool.protocol.lanes import Lane
from gpupool.protocol.task_types import serves
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing
from gpupool.server.bus import RECONCILER, Bus, InUse
from gpupool.server.dispatch import choice, names
from gpupool.server.dispatch.attempt import Attempt
from gpupool.server.dispatch.demand import Demand, Needs
from gpupool.server.dispatch.machine import Machine, Offer
from gpupool.server.dispatch.pool import Pool
from gpupool.server.dispatch.prefixes import Prefixes
from gpupool.server.dispatch.prospect import Prospect, expect
from gpupool.server.dispatch.queue import FairQueue
from gpupool.server.dispatch.switchboard import Switchboard

_STARTING = Prospect(Failed("unavailable", "The server has only just started. Try again."), hopeful=True)


@dataclass(eq=False)
class Claim:
    """One task's claim to a seat, across its attempts. Its demand changes only while it is not queued."""

    task: Task
    demand: Demand
    returning: bool = False
    avoid: set[Machine] = field(default_factory=set)  # those that just let it down, until the next beat
    waited: int = 0  # beats in the queue since its answer last grew
    stranded: int = 0  # those of them in a row when no machine could have served it

    def suits(self, offer: Offer) -> bool:
        needs = self.demand.needs
        return (
            offer.machine not in self.avoid
            and choice.eligible(needs, offer)
            and choice.has_room(offer, needs.lane)
        )


class Seating:
    """Invariant: no waiting task suits any machine outside `_freed`. So a newcomer jumps no queue."""

    def __init__(self, pool: Pool, bus: Bus, timing: Timing) -> None:
        self.switchboard = Switchboard(bus, timing, self.reconsider)
        self.queue: FairQueue[Claim] = FairQueue()
        self.changed = asyncio.Event()  # set once, and replaced
        self._pool = pool
        self._bus = bus
        self._timing = timing
        self._used: dict[str, bool] = {}  # since the last beat, as in `InUse`
        self._prefixes = Prefixes()
        self._seats: dict[Claim, asyncio.Future[Attempt]] = {}  # of those in the queue
        self._freed: set[Machine] = set()
        self._prospects: dict[
            Needs, Prospect
        ] = {}  # of waiting tasks, until the pool changes or a beat passes
        self._youth = timing.beats(timing.silence)  # beats that workers still have to announce themselves
        self._closed: Failed | None = None

    async def seat(self, claim: Claim) -> Attempt:
        """Raises `TaskError`."""
        if self._closed:
            raise _error(self._closed)
        self._fill()
        if attempt := self._start(claim):
            return attempt
        expected = self._expect(claim.demand.needs)
        if not expected.hopeful and not claim.returning:
            raise _error(expected.failure)
        self.queue.add(claim)
        seat: asyncio.Future[Attempt] = asyncio.Future()
        self._seats[claim] = seat
        try:
            return await asyncio.shield(seat)
        except asyncio.CancelledError:
            if self._seats.pop(claim, None):
                self.queue.remove(claim)
            elif not seat.exception():
                seat.result().release()
            raise

    def prospect(self, needs: Needs) -> Prospect:
        offers, listed = names.look_up(self._pool, needs)
        if not offers and not listed:
            starting = self._youth and not self._pool.offers()
            return _STARTING if starting else Prospect(names.unknown_model(self._pool, needs))
        if failure := names.wrong_type(needs, offers, listed):
            return Prospect(failure)
        offers = [offer for offer in offers if serves(offer.model.type, needs.type)]
        listed = listed if listed and serves(listed.type, needs.type) else None
        return expect(needs, offers, listed, self._timing.load_wait)

    def reconsider(self, machine: Machine) -> None:
        """It may have room now. Seats are handed out once the present message has been dealt with."""
        self._pool.rerank(machine)
        if not self._freed:
            asyncio.get_running_loop().call_soon(self._fill)
        self._freed.add(machine)

    def follow(self, machine: Machine) -> None:
        """Its worker has reported a change."""
        self._prospects.clear()
        self.reconsider(machine)

    def follow_rings(self, heads: list[Machine]) -> None:
        """The catalogue has changed. A task that an old ring let down may take the new one at once."""
        self._prospects.clear()
        for machine in heads:
            for claim in self._seats:
                claim.avoid.discard(machine)
            self.reconsider(machine)
        self._announce_change()

    def beat(self) -> None:
        for attempt in self.switchboard.attempts():
            if not attempt.released:
                self._note_use(attempt.task.model.casefold(), attempt.task.lane)
        self._report_use()
        self._youth = max(self._youth - 1, 0)
        self._prospects.clear()
        for claim in list(self._seats):
            while claim.avoid:
                self.reconsider(claim.avoid.pop())
            expected = self._expect(claim.demand.needs)
            claim.waited += 1
            claim.stranded = 0 if expected.hopeful else claim.stranded + 1
            grace = self._timing.beats(self._timing.resume_wait) if claim.returning else 0
            if claim.stranded > grace or claim.waited > self._timing.beats(self.patience(claim)):
                self._refuse(claim, expected.failure)

    def patience(self, claim: Claim) -> float:
        """Seconds that it may wait for a seat, and then to be accepted."""
        return self._timing.alone_wait if claim.demand.alone else self._timing.load_wait

    def close(self, failure: Failed) -> None:
        """End every task, and take no more."""
        self._closed = failure
        for claim in list(self._seats):
            self._refuse(claim, failure)
        for attempt in self.switchboard.attempts():
            attempt.fail(_error(failure))

    def _fill(self) -> None:
        if not self._freed:
            return
        offers = [offer for machine in self._freed for offer in machine.offers.values()]
        self._freed.clear()
        while self._seat_next(offers):
            pass
        self._announce_change()

    def _announce_change(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _note_use(self, name: str, lane: Lane) -> None:
        if listed := self._pool.listed.get(name):
            self._used[listed.model] = lane == "live" or self._used.get(listed.model, False)

    def _report_use(self) -> None:
        if self._used:
            self._bus.publish(RECONCILER, InUse(self._used))
            self._used = {}

    def _seat_next(self, offers: list[Offer]) -> bool:
        for lane in self.queue.lanes():
            wants = [needs for needs in self.queue.needs if needs.lane == lane]
            roomy = (offer for offer in offers if choice.has_room(offer, lane))
            if free := [offer for offer in roomy if any(choice.eligible(needs, offer) for needs in wants)]:
                for claim in self.queue.waiting(lane):
                    if any(map(claim.suits, free)) and (attempt := self._start(claim)):
                        self.queue.serve(claim)
                        self._seats.pop(claim).set_result(attempt)
                        return True
        return False

    def _start(self, claim: Claim) -> Attempt | None:
        demand = claim.demand
        if not (candidates := self._pool.shortlist(demand.needs, claim.suits)):
            return None
        cached = self._prefixes.cached(demand.marks)
        candidates += [
            each for each in cached if each in self._pool.serving(demand.needs.model) and claim.suits(each)
        ]
        offer = choice.choose(demand, candidates, cached)
        assert offer
        while choice.must_preempt(offer):
            self.switchboard.preempt(offer)
        attempt = self.switchboard.start(claim.task, offer)
        self._note_use(demand.needs.model, demand.needs.lane)
        self._prefixes.remember(demand.marks, offer)
        self._pool.rerank(offer.machine)
        return attempt

    def _expect(self, needs: Needs) -> Prospect:
        """The prospect of a task that must wait. It asks for a load, if one would help."""
        if (expected := self._prospects.get(needs)) is None:
            expected = self.prospect(needs)
            if expected.hopeful:
                self._prospects[needs] = expected
                self._note_use(needs.model, needs.lane)
                self._report_use()
            if idle := expected.load:
                idle.loads_asked += 1
                self.switchboard.send(idle.worker.link, Load(idle.model.names[0], needs.lane))
        return expected

    def _refuse(self, claim: Claim, failure: Failed) -> None:
        self.queue.remove(claim)
        self._seats.pop(claim).set_exception(_error(failure))


def _error(failure: Failed) -> TaskError:
    return TaskError(failure.code, failure.message, failure.param, failure.retry_after)
