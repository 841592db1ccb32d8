"""The SDK's calls for the types of job other than `llm`."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Unpack

from gpupool.client.base import PathLike
from gpupool.client.batches import BatchCalls
from gpupool.client.errors import RequestError
from gpupool.client.jobs import JobCalls, RunOptions
from gpupool.errors import GpupoolError
from gpupool.protocol.embeddings import EmbeddingResult, RerankResult
from gpupool.protocol.images import ImageResult
from gpupool.protocol.speech import SpeechResult
from gpupool.protocol.vision import VisionResult, VisionTask

_INLINE_BYTES = 2**24  # in base64 it still fits a JSON body


class MediaCalls(JobCalls, BatchCalls):
    async def embed(
        self,
        texts: str | Sequence[str],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> EmbeddingResult:
        """Run an `embedding` job: a vector for each text, in order."""
        params = {"texts": texts, "model": model, "dimensions": dimensions, "truncate": truncate}
        return await self._run_as(EmbeddingResult, "embedding", params, options)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str | None = None,
        top_n: int | None = None,
        truncate: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> RerankResult:
        """Run a `rerank` job: the documents' indexes, the most relevant first."""
        params = {
            "query": query,
            "documents": documents,
            "model": model,
            "top_n": top_n,
            "truncate": truncate,
        }
        return await self._run_as(RerankResult, "rerank", params, options)

    async def generate_image(
        self,
        prompt: str,
        *,
        model: str | None = None,
        negative_prompt: str | None = None,
        width: int | None = None,
        height: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        **options: Unpack[RunOptions],
    ) -> ImageResult:
        """Run an `image_gen` job. The result's `image` is a PNG file's bytes."""
        params = {
            "prompt": prompt,
            "model": model,
            "negative_prompt": negative_prompt,
            "width": width,
            "height": height,
            "steps": steps,
            "seed": seed,
        }
        return await self._run_as(ImageResult, "image_gen", params, options)

    async def ask_image(
        self,
        image: bytes | PathLike,
        question: str | None = None,
        *,
        task: VisionTask | None = None,
        model: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        **options: Unpack[RunOptions],
    ) -> VisionResult:
        """Run a `vision` job on a picture: a file's bytes, or its path."""
        params = {
            "image_base64": _base64(image),
            "question": question,
            "task": task,
            "model": model,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed,
        }
        return await self._run_as(VisionResult, "vision", params, options)

    async def transcribe(
        self,
        audio: bytes | PathLike,
        *,
        model: str | None = None,
        language: str | None = None,
        task: Literal["transcribe", "translate"] | None = None,
        prompt: str | None = None,
        **options: Unpack[RunOptions],
    ) -> SpeechResult:
        """Run a `whisper` job on a recording: a file's bytes, or its path, which a large one must be.

        A large one is uploaded, so it never goes directly. The upload is deleted if the job has ended.
        """
        params = {"model": model, "language": language, "task": task, "prompt": prompt}
        if isinstance(audio, bytes) or not _is_large(Path(audio)):
            return await self._run_as(
                SpeechResult, "whisper", params | {"audio_base64": _base64(audio)}, options
            )
        file = await self.upload_file(audio, purpose="user_data")
        try:
            options["direct"] = False
            return await self._run_as(SpeechResult, "whisper", params | {"file_id": file.id}, options)
        finally:
            with suppress(RequestError):  # the server keeps the file of a job that is still open
                await self.delete_file(file.id)


def _is_large(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > _INLINE_BYTES


def _base64(source: bytes | PathLike) -> str:
    try:
        return base64.b64encode(source if isinstance(source, bytes) else Path(source).read_bytes()).decode()
    except OSError as error:
        raise GpupoolError(f"Cannot read {source!s:.200}: {error.strerror}") from None
