"""The SDK's calls for the types of job other than `llm`."""

from collections.abc import Sequence
from typing import Unpack

from gpupool.client.batches import BatchCalls
from gpupool.client.jobs import JobCalls, RunOptions
from gpupool.protocol.embeddings import EmbeddingResult, RerankResult
from gpupool.protocol.images import ImageResult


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
