"""Runs a batch's line as a job: read from the input file, and answered in its endpoint's format."""

import asyncio
from collections.abc import Sequence

from gpupool.api.generation import Generation
from gpupool.api.openai.chat import ChatFormat
from gpupool.api.openai.completions import CompletionFormat
from gpupool.api.openai.embeddings import embedding_list, ranked_list
from gpupool.api.openai.envelope import Envelope
from gpupool.api.openai.images import image_list
from gpupool.api.service import TaskStream, provenance
from gpupool.protocol.batches import Endpoint
from gpupool.protocol.events import Output
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import Embeddings, Images, ImageTask, Relevance, RerankTask
from gpupool.protocol.orders import Order, result_of
from gpupool.protocol.tasks import GenerateTask
from gpupool.server.batches.blobs import Blobs
from gpupool.server.batches.lines import parse
from gpupool.server.jobs.ledger import Claim

_FORMATS: dict[Endpoint, type[Envelope]] = {
    "/v1/chat/completions": ChatFormat,
    "/v1/completions": CompletionFormat,
}


class LineJob:
    def __init__(self, endpoint: Endpoint, blobs: Blobs, limits: Limits) -> None:
        self._endpoint = endpoint
        self._blobs = blobs
        self._limits = limits

    async def load(self, claim: Claim) -> Order:
        assert claim.file_id
        line = await asyncio.to_thread(self._blobs.read, claim.file_id, claim.input_offset, claim.input_bytes)
        return parse(line, self._endpoint, self._limits)[1]

    async def answer(self, order: Order, stream: TaskStream) -> object:
        task = order.task
        if isinstance(task, GenerateTask):
            generation = Generation(task, stream)
            choices = await generation.collect()
            return _FORMATS[self._endpoint](generation, include_usage=False).whole(choices)
        return _reply(order, [output async for output in stream]) | {"gpupool": provenance(stream)}


def _reply(order: Order, outputs: Sequence[Output]) -> dict[str, object]:
    task, notes = order.task, order.notes
    match task:
        case RerankTask():
            scores = result_of(outputs, Relevance)
            return ranked_list(scores, task, int(notes["top_n"]), with_documents=bool(notes["documents"]))
        case ImageTask():
            return image_list(result_of(outputs, Images), task.seed, as_urls=bool(notes["urls"]))
    return embedding_list(result_of(outputs, Embeddings), task.model, in_base64=bool(notes["base64"]))
