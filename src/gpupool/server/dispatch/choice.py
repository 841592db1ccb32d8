"""Which worker gets a task: pure functions of the pool's snapshot."""

from collections.abc import Collection, Mapping

from gpupool.protocol.lanes import Lane
from gpupool.protocol.task_types import serves
from gpupool.server.dispatch.demand import Demand, Needs
from gpupool.server.dispatch.machine import Machine, Offer
from gpupool.server.dispatch.regions import round_trip
from gpupool.server.dispatch.speed import Speed, slowdown

_BATCH_SPARE = 4  # an engine holds one line in reserve for each four that it steps, and so never runs dry
_BATCH_WEIGHT = 0.25  # of a batch line in the load that other work meets, since the engine sets it aside
_TRIPS = 4  # round trips that distance costs an answer: its task, its tokens, and packets sent again
_MOVE_SECONDS = 1.0  # what a recovery costs, beside the prefill
_GUESS = Speed(decode=0.02, prefill=0.001)  # until some candidate has been measured


def permitted(needs: Needs, offer: Offer) -> bool:
    """Whether the key may use that model."""
    return needs.allowed is None or not needs.allowed.isdisjoint(offer.names)


def trusted(needs: Needs, offer: Offer) -> bool:
    return needs.guests or not offer.guest


def in_region(needs: Needs, offer: Offer) -> bool:
    return needs.cross_region or offer.within(needs.region)


def compatible(needs: Needs, offer: Offer) -> bool:
    """Whether it could go on with an answer begun elsewhere. One that was never loaded may turn out to."""
    model = offer.model
    if model.info is None:
        most = model.context or (model.assigned and model.assigned.context)
        return not most or most >= needs.window
    return offer.context >= needs.window and needs.fingerprint in (None, model.info.fingerprint)


def eligible(needs: Needs, offer: Offer) -> bool:
    """Whether it may serve the task, once it is loaded and has room."""
    return (
        needs.model in offer.names
        and serves(offer.model.type, needs.type)
        and needs.worker in (None, offer.worker.worker)
        and offer.machine.lending
        and trusted(needs, offer)
        and in_region(needs, offer)
        and permitted(needs, offer)
        and compatible(needs, offer)
    )


def free_seats(machine: Machine, lane: Lane) -> int | None:
    """What the owner's limit leaves, if there is one. A live request may take a batch line's seat."""
    seats = machine.worker.status.lending.seats
    if seats is None:
        return None
    return seats - machine.tasks.total() + (machine.tasks["batch"] if lane == "live" else 0)


def engine_room(offer: Offer, lane: Lane) -> int:
    """How many more sequences the engine could step. Batch lines take no room from other work."""
    batch = offer.max_batch
    if offer.urgent >= batch or (offer.alone and (offer.alone, lane) != ("batch", "live")):
        return 0
    return batch - offer.urgent + (batch // _BATCH_SPARE - offer.batched if lane == "batch" else 0)


def has_room(offer: Offer, lane: Lane) -> bool:
    machine = offer.machine
    if not offer.ready or not machine.lending or machine.rest or engine_room(offer, lane) <= 0:
        return False
    seats = free_seats(machine, lane)
    return seats is None or seats > 0


def room(offer: Offer, lane: Lane) -> int:
    """How many more tasks of one sequence could start, now or once its model has loaded."""
    if offer.machine.rest or not (offer.ready or not (offer.is_head or offer.model.state == "failed")):
        return 0
    free, seats = engine_room(offer, lane), free_seats(offer.machine, lane)
    return max(free if seats is None else min(free, seats), 0)


def must_preempt(offer: Offer) -> bool:
    """Whether the room that it has for a live request is still held by a batch line."""
    seats = free_seats(offer.machine, "batch")
    return offer.alone == "batch" or (seats is not None and seats <= 0)


def load(offer: Offer, lane: Lane) -> float:
    urgent, batched = offer.urgent, offer.batched
    if others := offer.elsewhere:
        urgent, batched = urgent + others.total() - others["batch"], batched + others["batch"]
    return urgent + batched * (1.0 if lane == "batch" else _BATCH_WEIGHT)


def predicted_finish(demand: Demand, offer: Offer, cached: int, assumed: Speed) -> float:
    """Seconds from now, with risks counted as time. `assumed` stands in for what was never measured."""
    machine, needs = offer.machine, demand.needs
    crowd = load(offer, needs.lane)
    per_token = offer.speed.prefill or assumed.prefill
    answer = demand.answer_tokens * (offer.speed.decode or assumed.decode)
    rounds = max(1.0, (crowd + demand.sequences) / offer.max_batch)  # what does not fit one step queues
    seconds = max(demand.prompt_tokens - cached, 0) * per_token
    seconds += answer * slowdown(crowd + demand.sequences) * rounds
    seconds += _TRIPS * round_trip(needs.region, machine.region)
    if demand.alone:
        seconds += answer * offer.tasks  # it starts once the others have ended
    move = _MOVE_SECONDS + demand.prompt_tokens * per_token
    ends_early = machine.hours_left is not None and machine.hours_left < seconds
    risks = machine.failures + ends_early + (offer.context < demand.full_window) + must_preempt(offer)
    return seconds + risks * (seconds + move)


def choose(demand: Demand, offers: Collection[Offer], cached: Mapping[Offer, int]) -> Offer | None:
    """The earliest predicted finish among those that could start it now.

    An engine that was never measured passes for as fast as the fastest and wins a tie, so it gets its trial.
    """
    open_ = [each for each in offers if eligible(demand.needs, each) and has_room(each, demand.needs.lane)]
    assumed = Speed(
        min((each.speed.decode for each in open_ if each.speed.decode), default=_GUESS.decode),
        min((each.speed.prefill for each in open_ if each.speed.prefill), default=_GUESS.prefill),
    )

    def cost(offer: Offer) -> tuple[float, int, float]:
        return predicted_finish(demand, offer, cached.get(offer, 0), assumed), offer.tasks, offer.speed.decode

    return min(open_, key=cost, default=None)


def rank(offer: Offer) -> tuple[float, float]:
    """Lower is better, for any task. It picks the few that are worth a full prediction."""
    crowd = load(offer, "live")
    return offer.speed.decode * slowdown(crowd + 1) * (1 + offer.machine.failures), crowd
