"""All that differs between `Client` and `AsyncClient`: how they send, and how they sleep.

Every call is written once, as a coroutine over a `Wire`. A `BlockingWire` blocks where the other would
suspend, so a coroutine over it ends in its first step, and needs no event loop and no thread.
"""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

import httpx2

from gpupool.client.address import Address

T = TypeVar("T")


class Wire(Protocol):
    def __init__(self, address: Address) -> None: ...

    async def send(self, request: httpx2.Request) -> httpx2.Response: ...

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


class AsyncWire:
    def __init__(self, address: Address) -> None:
        self._http = address.http(httpx2.AsyncClient)

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        return await self._http.send(request)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._http.aclose()


class BlockingWire:
    def __init__(self, address: Address) -> None:
        self._http = address.http(httpx2.Client)

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        return self._http.send(request)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def close(self) -> None:
        self._http.close()


def finish(call: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that awaits only a `BlockingWire`."""
    try:
        call.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("A blocking call awaited something other than its wire")
