"""Erases what is older than the admin's retention, a little at a time."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

from sqlalchemy import ColumnElement, Connection, Executable, Table, delete, select

from gpupool.protocol.events import TaskError
from gpupool.server.store.database import Database
from gpupool.server.store.slices import SLICE

_DAY = 86400
_LONGEST_PAUSE = 3600  # seconds between sweeps

log = logging.getLogger(__name__)


async def expiring(days: float | None, expire: Callable[[float], Awaitable[None]]) -> None:
    """Calls `expire` from time to time, with the moment before which things are too old."""
    while days is not None:
        try:
            await expire(time.time() - days * _DAY)
        except TaskError as error:
            log.warning("Old jobs and files stay until the next sweep. %s", error)
        await asyncio.sleep(min(max(days * _DAY, 1), _LONGEST_PAUSE))


@contextmanager
def unless_overtaken() -> Iterator[None]:
    """A sweep passes over what a client or another server has just deleted, or put to use again."""
    try:
        yield
    except TaskError as error:
        if error.failure.code not in ("not_found", "conflict"):
            raise


async def erase_where(db: Database, table: Table, *where: ColumnElement[bool]) -> None:
    """The search is a read, so that it holds up no writer."""
    query = select(table.c.seq).where(*where).limit(SLICE)
    while found := await db.read(lambda connection: connection.scalars(query).all()):
        await db.write(partial(_execute, delete(table).where(table.c.seq.in_(found), *where)))


def _execute(statement: Executable, connection: Connection) -> None:
    connection.execute(statement)
