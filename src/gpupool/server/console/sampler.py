"""Samples this replica's metrics for the console's charts, and hears the other replicas' samples."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from gpupool.server.bus import SERVED, Bus, BusMessage, Served
from gpupool.server.console.history import TICK, History
from gpupool.server.dispatch.tally import Tally

_Reading = Counter[str | float]  # by a counter's name, or by the bound of a bucket of first tokens


class Sampler:
    def __init__(self, tally: Tally, bus: Bus) -> None:
        self.history = History()
        self._tally = tally
        self._bus = bus

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._bus.subscribe(SERVED, self._hear), asyncio.TaskGroup() as group:
            sampling = group.create_task(self._keep_sampling())
            yield
            sampling.cancel()

    def _hear(self, message: BusMessage) -> None:
        if isinstance(message, Served):
            self.history.add(message, time.time())

    async def _keep_sampling(self) -> NoReturn:
        """Ticks follow the wall clock, so that the replicas' agree. An idle replica says nothing."""
        before = self._read()
        while True:
            start, gone = divmod(time.time(), TICK)
            await asyncio.sleep(TICK - gone)
            now = self._read()
            if more := now - before:
                waits = tuple((bound, more[bound]) for bound in now if isinstance(bound, float))
                counts = more["tokens"], more["requests"], more["recoveries"]
                self._bus.publish(SERVED, Served(int(start) * TICK, *counts, waits))
            before = now

    def _read(self) -> _Reading:
        """Summed over models and lanes."""
        tally, reading = self._tally, _Reading()
        metrics = {
            "tokens": tally.generated_tokens,
            "requests": tally.tasks,
            "recoveries": tally.recoveries,
            "waits": tally.first_token,
        }
        for name, metric in metrics.items():
            for sample in (sample for family in metric.collect() for sample in family.samples):
                if sample.name.endswith("_total"):
                    reading[name] += int(sample.value)
                elif sample.name.endswith("_bucket"):
                    reading[float(sample.labels["le"])] += int(sample.value)
        return reading
