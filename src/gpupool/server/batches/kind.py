"""Runs a batch's line as a job: read from the input file, and answered in its endpoint's format."""

import asyncio

from gpupool.api.generation import Generation
from gpupool.api.openai.chat import ChatFormat
from gpupool.api.openai.completions import CompletionFormat
from gpupool.api.openai.envelope import Envelope
from gpupool.protocol.batches import Endpoint
from gpupool.protocol.limits import Limits
from gpupool.protocol.tasks import Task
from gpupool.server.batches.blobs import Blobs
from gpupool.server.batches.lines import parse
from gpupool.server.jobs.ledger import Claim

FORMATS: dict[Endpoint, type[Envelope]] = {
    "/v1/chat/completions": ChatFormat,
    "/v1/completions": CompletionFormat,
}


class LineJob:
    def __init__(self, endpoint: Endpoint, blobs: Blobs, limits: Limits) -> None:
        self._endpoint = endpoint
        self._blobs = blobs
        self._limits = limits

    async def load(self, claim: Claim) -> Task:
        assert claim.file_id
        line = await asyncio.to_thread(self._blobs.read, claim.file_id, claim.input_offset, claim.input_bytes)
        return parse(line, self._endpoint, self._limits)[1]

    async def answer(self, generation: Generation) -> object:
        choices = await generation.collect()
        return FORMATS[self._endpoint](generation, include_usage=False).whole(choices)
