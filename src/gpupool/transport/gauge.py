"""Measuring a link's round trip, and its bandwidth each way."""

import asyncio
import time
from typing import Any

from gpupool.protocol.rings import ECHO_BYTES, Ping, Pong, Reach
from gpupool.transport.link import Link, encode

_PINGS, _PONGS = "pings", "pongs"  # lanes
_TRIPS = 4
_SIZES = (ECHO_BYTES // 64, ECHO_BYTES // 16, ECHO_BYTES // 4, ECHO_BYTES)  # a slow link stops at a small one
_TELLING = 0.1  # seconds. A transfer that takes this long, and longer than a round trip, shows the bandwidth


def answer(link: Link[Any], ping: Ping) -> None:
    """One at a time, so that pings cannot fill the link's queue."""
    if not link.is_sending(_PONGS):
        link.send(encode(Pong(ping.number, bytes(ping.wanted))), _PONGS)


class Gauge:
    def __init__(self, link: Link[Any]) -> None:
        self._link = link
        self._number = 0
        self._answered = asyncio.Event()

    def hear(self, frame: Ping | Pong) -> None:
        if isinstance(frame, Ping):
            answer(self._link, frame)
        elif frame.number == self._number:
            self._answered.set()

    async def measure(self) -> Reach:
        """It waits for ever on a link that has gone."""
        trip = min([await self._time(0, 0) for _ in range(_TRIPS)])
        return Reach(trip, await self._rate(trip, up=True), await self._rate(trip, up=False))

    async def _rate(self, trip: float, *, up: bool) -> float:
        for size in _SIZES:
            seconds = await (self._time(size, 0) if up else self._time(0, size)) - trip
            if seconds > max(_TELLING, trip):
                break
        return max(size / max(seconds, 1e-4), 1.0)

    async def _time(self, sent: int, wanted: int) -> float:
        self._number += 1
        self._answered.clear()
        start = time.perf_counter()
        self._link.send(encode(Ping(self._number, wanted, bytes(sent))), _PINGS)
        await self._answered.wait()
        return time.perf_counter() - start
