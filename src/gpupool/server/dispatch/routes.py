"""The admin's view of the workers and of the queue."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence

from fastapi import APIRouter, Response

from gpupool.api.auth import AdminCaller
from gpupool.api.errors import json_response
from gpupool.protocol.assignments import Capacity
from gpupool.protocol.enrolment import Enrolled
from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.pool import EngineView, FailedModel, LaneCounts, RegionQueue, WorkerView
from gpupool.server.dispatch.dispatcher import Dispatcher
from gpupool.server.dispatch.machine import Machine, Offer
from gpupool.server.dispatch.speed import Speed

Backlog = Sequence[tuple[str | None, str, int]]  # jobs that are not claimed yet: (region, lane, count)


def pool_routes(
    dispatcher: Dispatcher,
    enrolled: Callable[[], Awaitable[Sequence[Enrolled]]],
    backlog: Callable[[], Awaitable[Backlog]],
) -> APIRouter:
    router = APIRouter(prefix="/api/v1")

    @router.get("/workers")
    async def list_workers(caller: AdminCaller) -> Response:
        """Every enrolled worker, linked or not."""
        machines = dispatcher.pool.machines
        return json_response([_worker(each, machines.get(each.id)) for each in await enrolled()])

    @router.get("/queue")
    async def show_queue(caller: AdminCaller) -> Response:
        """Running and waiting tasks, by region."""
        return json_response(_regions(dispatcher, await backlog()))

    return router


def _worker(enrolled: Enrolled, machine: Machine | None) -> WorkerView:
    if machine is None:
        return WorkerView(enrolled.id, enrolled.name, "offline", enrolled.region, enrolled.guest)
    status, online = machine.worker.status, machine.worker.online
    models = status.models if online else ()
    loaded = [each for each in models if each.state == "ready" and each.info]
    downloading = models if machine.lending else ()
    return WorkerView(
        id=enrolled.id,
        name=status.name,
        status=status.lending.state if online else "offline",
        region=status.region,
        guest=enrolled.guest,
        reason=status.lending.reason if online else None,
        country=status.country,
        city=status.city,
        hardware=status.hardware,
        running_tasks=machine.all_tasks.total(),
        seats=status.lending.seats,
        loaded_models=list(dict.fromkeys(each.model for each in loaded)),
        loading_models=[each.model for each in models if each.state == "loading"],
        idle_models=[each.model for each in models if each.state == "idle"],
        failed_models=[FailedModel(each.model, each.problem) for each in models if each.state == "failed"],
        engines=[
            _engine(each, machine.offers.get(each.names[0]) if each.takes_tasks else None) for each in loaded
        ],
        downloads={each.model: each.download for each in downloading if each.download},
        lent_bytes=_lent(status.capacity) if status.capacity else None,
    )


def _lent(capacity: Capacity) -> int:
    memory = sum(card.memory_bytes for card in capacity.cards)
    return min(memory, capacity.cap_bytes or memory)


def _engine(model: ModelStatus, offer: Offer | None) -> EngineView:
    """A stage has no offer."""
    info = model.info
    assert info
    decode, prefill = (
        round(1 / seconds, 1) if seconds else None for seconds in (offer.speed if offer else Speed())
    )
    return EngineView(
        model.model,
        model.alias,
        info.device,
        info.kernels,
        info.context,
        info.spilled_bytes,
        offer.tasks + offer.elsewhere.total() if offer else 0,
        decode,
        prefill,
        model.type,
        info.part.layers if info.part else None,
    )


def _regions(dispatcher: Dispatcher, backlog: Backlog) -> list[RegionQueue]:
    workers: Counter[str | None] = Counter()
    longest: Counter[str | None] = Counter()  # beats
    running: dict[str | None, Counter[str]] = defaultdict(Counter)
    waiting: dict[str | None, Counter[str]] = defaultdict(Counter)
    for machine in dispatcher.pool.machines.values():
        if machine.worker.online:
            workers[machine.region] += machine.lending
            running[machine.region].update(machine.all_tasks.elements())
    for each in dispatcher.census.waiting():
        waiting[each.region][each.lane] += each.count
        longest[each.region] = max(longest[each.region], each.longest)
    for region, lane, count in backlog:
        waiting[region and region.casefold()][lane] += count
    return [
        RegionQueue(
            region,
            workers[region],
            LaneCounts(**running[region]),
            LaneCounts(**waiting[region]),
            longest[region] * dispatcher.timing.beat,
        )
        for region in sorted({*workers, *waiting}, key=lambda region: (region is None, region))
    ]
