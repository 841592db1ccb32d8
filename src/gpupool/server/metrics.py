"""`/metrics`: dispatch's tally, beside the state of the pool and the queue at the moment of asking."""

import asyncio
from collections import Counter as Counts
from collections.abc import Awaitable, Callable, Iterable

from fastapi import APIRouter, Response
from prometheus_client import Counter, Gauge, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from gpupool.api.auth import AdminCaller
from gpupool.protocol.events import TaskError
from gpupool.server.bus import Bus
from gpupool.server.dispatch import Dispatcher
from gpupool.server.dispatch.queue import LANES
from gpupool.server.dispatch.routes import Backlog

_DATABASE_SECONDS = 2.0  # a scrape is needed most when the database hangs


class Metrics:
    def __init__(self, dispatcher: Dispatcher, bus: Bus, backlog: Callable[[], Awaitable[Backlog]]) -> None:
        self._dispatcher = dispatcher
        self._backlog = backlog
        self._registry = registry = dispatcher.tally.registry
        disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "gpupool", registry=registry)

        self._requests = Counter(
            "http_requests_total", "HTTP requests.", ("handler", "status"), "gpupool", registry=registry
        )
        self._workers = gauge("workers", "Linked workers.", "status")
        self._engines = gauge("model_engines", "Engines and rings that can answer now.", "model")
        self._running = gauge("tasks_running", "This server's tasks that workers hold.", "lane")
        self._waiting = gauge("tasks_waiting", "This server's tasks that wait for a worker.", "lane")
        self._queued = gauge("jobs_queued", "The pool's jobs and batch lines that have not started.", "lane")
        self._database_up = gauge("database_up", "1 if the database answered this scrape.")
        gauge("bus_up", "1 while the server reaches its bus.").set_function(lambda: bus.connected)
        gauge("draining", "1 once the server has been told to stop.").set_function(
            lambda: dispatcher.stopping
        )

    def count_request(self, handler: str, status: int) -> None:
        self._requests.labels(handler, status).inc()

    async def scrape(self) -> bytes:
        await self._read_backlog()
        pool, queue = self._dispatcher.pool, self._dispatcher.seating.queue
        machines = [each for each in pool.machines.values() if each.worker.online]
        states = Counts[str](each.worker.status.lending.state for each in machines)
        _show(self._workers, states, ("online", "paused", "draining"))
        ready = (each for each in pool.offers() if each.ready and each.machine.lending)
        known = (each.model.names[0] for each in pool.offers())
        _show(self._engines, Counts(each.model.names[0] for each in ready), known)
        _show(self._running, Counts(lane for each in machines for lane in each.tasks.elements()), LANES)
        _show(self._waiting, Counts(claim.demand.needs.lane for claim in queue), LANES)
        return generate_latest(self._registry)

    async def _read_backlog(self) -> None:
        try:
            async with asyncio.timeout(_DATABASE_SECONDS):
                backlog = await self._backlog()
        except (TaskError, TimeoutError):
            self._queued.clear()
            self._database_up.set(0)
            return
        queued = Counts[str]()
        for _, lane, count in backlog:
            queued[lane] += count
        _show(self._queued, queued, ("job", "batch"))
        self._database_up.set(1)


def _show(gauge: Gauge, counts: Counts[str], labels: Iterable[str]) -> None:
    gauge.clear()
    for label in labels:
        gauge.labels(label).set(counts[label])


def metrics_routes(metrics: Metrics) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics", response_class=Response)
    async def show_metrics(caller: AdminCaller) -> Response:
        """This server's figures, in Prometheus's text format."""
        return Response(await metrics.scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
