"""What differs between types of job: where the task is kept, and how its result is written."""

from typing import Protocol

import msgspec
from sqlalchemy import select

from gpupool.api.generation import Generation
from gpupool.protocol.events import TaskError
from gpupool.protocol.jobs import llm_result
from gpupool.protocol.tasks import Task
from gpupool.server.jobs.ledger import Claim
from gpupool.server.jobs.tables import job_inputs
from gpupool.server.store.database import Database


class Kind(Protocol):
    async def load(self, claim: Claim) -> Task: ...

    async def answer(self, generation: Generation) -> object:
        """Follows the task to its end, and gives the result to be kept as JSON."""


class LLMJob:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def load(self, claim: Claim) -> Task:
        query = select(job_inputs.c.input).filter_by(id=claim.id)
        packed = await self._db.read(lambda connection: connection.scalar(query))
        if packed is None:
            raise TaskError("conflict", "The job has ended.")
        return msgspec.msgpack.decode(packed, type=Task)

    async def answer(self, generation: Generation) -> object:
        return llm_result(generation.stream.accepted, [output async for output in generation.outputs()])
