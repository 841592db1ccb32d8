"""What differs between a job and a batch's line: where its order is kept, and how its result is written."""

import asyncio
from typing import Protocol

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, select

from gpupool.api.service import TaskStream
from gpupool.protocol.events import TaskError
from gpupool.protocol.media import SpeechTask
from gpupool.protocol.orders import JobKind, Order
from gpupool.protocol.tasks import Task
from gpupool.server.jobs.ledger import Claim
from gpupool.server.jobs.tables import job_inputs
from gpupool.server.store.database import Database


class Kind(Protocol):
    async def load(self, claim: Claim) -> Order: ...

    async def answer(self, order: Order, stream: TaskStream) -> object:
        """Follows the task to its end, and gives the result to be kept as JSON."""


class Uploads(Protocol):
    """The files that a job may name."""

    def hold(self, connection: Connection, key_id: str, file_id: str) -> int:
        """Its bytes. It stays until the transaction ends. Raises `TaskError` unless it is that key's."""

    def read(self, file_id: str) -> bytes:
        """It blocks."""


def pack(order: Order) -> bytes:
    """An order that is only a task is kept as that task."""
    return msgspec.msgpack.encode(order if order.notes or order.file_id else order.task)


def unpack(packed: bytes) -> Order:
    stored: Order | Task = msgspec.msgpack.decode(packed, type=Order | Task)
    return stored if isinstance(stored, Order) else Order(stored)


class StoredJob:
    def __init__(self, kind: JobKind, db: Database, uploads: Uploads) -> None:
        self._kind = kind
        self._db = db
        self._uploads = uploads

    async def load(self, claim: Claim) -> Order:
        query = select(job_inputs.c.input).filter_by(id=claim.id)
        packed = await self._db.read(lambda connection: connection.scalar(query))
        if packed is None:
            raise TaskError("conflict", "The job has ended.")
        order = unpack(packed)
        if order.file_id and isinstance(order.task, SpeechTask):
            audio = await asyncio.to_thread(self._uploads.read, order.file_id)
            return replace(order, task=replace(order.task, audio=audio))
        return order

    async def answer(self, order: Order, stream: TaskStream) -> object:
        outputs = [output async for output in stream]
        return self._kind.result(order, stream.accepted, outputs)
