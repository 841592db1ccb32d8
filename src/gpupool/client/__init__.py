"""The Python SDK, and the plain OpenAI client behind `gpupool chat` and `gpupool bench`."""

from gpupool.client.clients import AsyncClient, Client
from gpupool.client.errors import (
    BadBatchError,
    JobFailedError,
    RefusedError,
    RequestError,
    UnreachableError,
    WaitTimeoutError,
)
from gpupool.errors import GpupoolError
from gpupool.protocol.batches import Batch, ResultLine
from gpupool.protocol.embeddings import EmbeddingResult, RerankResult
from gpupool.protocol.images import ImageResult
from gpupool.protocol.jobs import Job, LLMResult
from gpupool.protocol.speech import SpeechResult
from gpupool.protocol.vision import VisionResult

__all__ = [
    "AsyncClient",
    "BadBatchError",
    "Batch",
    "Client",
    "EmbeddingResult",
    "GpupoolError",
    "ImageResult",
    "Job",
    "JobFailedError",
    "LLMResult",
    "RefusedError",
    "RequestError",
    "RerankResult",
    "ResultLine",
    "SpeechResult",
    "UnreachableError",
    "VisionResult",
    "WaitTimeoutError",
]
