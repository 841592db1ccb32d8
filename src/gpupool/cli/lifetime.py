"""The life of a command that runs until it is told to stop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from gpupool.cli.terminal import inert
from gpupool.errors import GpupoolError
from gpupool.host.signals import stop_requests

Work = Coroutine[Any, Any, object]


def run_until_stopped(main: Callable[[asyncio.Event, asyncio.Event], Work]) -> None:
    """`main` is given two events: that it should stop, and that it should hurry."""

    async def run() -> None:
        hurry = asyncio.Event()
        with stop_requests(hurry) as stop:
            await main(stop, hurry)

    try:
        asyncio.run(run())
    except ExceptionGroup as group:
        expected, others = group.split(GpupoolError)
        if others or not expected:
            raise
        cause: Exception = expected
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise cause from None


@asynccontextmanager
async def meanwhile(work: Work) -> AsyncIterator[None]:
    """Do `work` beside the block, and no longer than the block lasts."""
    async with asyncio.TaskGroup() as group:
        task = group.create_task(work)
        yield
        task.cancel()


async def first_of(*works: Work) -> None:
    """Wait until one of them ends, and cancel the others."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in works]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


def say(text: str) -> None:
    print(inert(text), flush=True)
