"""What a client asks of an embedding or reranking model, on a route or in a job, and what a job gives."""

import struct
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpupool.protocol.events import Accepted, Output
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import Embeddings, EmbedTask, Relevance, RerankTask
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.openai.generation import Positive, check_limit
from gpupool.protocol.orders import JobKind, ModelName, Order, read_params, result_of

_TOKEN_IDS = (
    "`input` holds token ids, which mean nothing to another tokenizer. Send text. "
    "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False."
)


class _EmbeddingOptions(Struct, frozen=True, kw_only=True):
    model: ModelName
    dimensions: Positive | None = None
    truncate: bool | None = None  # cut a text that is past the model's window, rather than refuse it

    def _task(self, task_id: str, texts: tuple[str, ...], param: str, limits: Limits) -> EmbedTask:
        _check_count(texts, param, limits)
        return EmbedTask(texts, self.dimensions, bool(self.truncate), id=task_id, model=self.model)


class EmbeddingRequest(_EmbeddingOptions, frozen=True):
    """Turn texts into vectors."""

    input: str | tuple[str | int | tuple[int, ...], ...]  # ids are read only to be refused
    encoding_format: Literal["float", "base64"] | None = None
    user: str | None = None

    def to_task(self, task_id: str, limits: Limits) -> EmbedTask:
        given = (self.input,) if isinstance(self.input, str) else self.input
        texts = tuple(text for text in given if isinstance(text, str))
        if len(texts) < len(given):
            raise invalid("input", _TOKEN_IDS)
        return self._task(task_id, texts, "input", limits)


class _EmbeddingParams(_EmbeddingOptions, frozen=True):
    texts: str | tuple[str, ...]


class Document(Struct, frozen=True):
    text: str


class _RerankParams(Struct, frozen=True, kw_only=True):
    model: ModelName
    query: Annotated[str, Meta(min_length=1)]
    documents: tuple[str | Document, ...]
    top_n: Positive | None = None
    truncate: bool | None = None

    def to_task(self, task_id: str, limits: Limits) -> RerankTask:
        texts = tuple(each if isinstance(each, str) else each.text for each in self.documents)
        _check_count(texts, "documents", limits)
        return RerankTask(self.query, texts, bool(self.truncate), id=task_id, model=self.model)


class RerankRequest(_RerankParams, frozen=True, kw_only=True):
    """Order documents by how well they answer a query."""

    return_documents: bool | None = None  # true
    user: str | None = None


class InputUsage(Struct, frozen=True):
    prompt_tokens: int
    total_tokens: int


class EmbeddingResult(Struct, frozen=True):
    embeddings: list[list[float]]
    usage: InputUsage


class Ranked(Struct, frozen=True, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class RerankResult(Struct, frozen=True):
    results: list[Ranked]  # the most relevant first
    usage: InputUsage


def usage_of(result: Embeddings | Relevance) -> InputUsage:
    return InputUsage(result.tokens, result.tokens)


def floats(vector: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))


def ranking(relevance: Relevance, top_n: int | None) -> list[Ranked]:
    ranked = [Ranked(index, score) for index, score in enumerate(relevance.scores)]
    return sorted(ranked, key=lambda each: -each.relevance_score)[:top_n]


def _check_count(texts: Sequence[str], param: str, limits: Limits) -> None:
    if not texts:
        raise invalid(param, f"`{param}` is empty. Send at least one text.")
    check_limit(limits, "max_embedding_inputs", len(texts), param, f"The number of texts in `{param}`")


def _embedding_order(params: Mapping[str, Any], task_id: str, limits: Limits) -> Order:
    asked = read_params(params, _EmbeddingParams, limits)
    texts = (asked.texts,) if isinstance(asked.texts, str) else asked.texts
    return Order(asked._task(task_id, texts, "texts", limits))


def _embedding_result(order: Order, accepted: Accepted, outputs: Sequence[Output]) -> EmbeddingResult:
    result = result_of(outputs, Embeddings)
    return EmbeddingResult([floats(vector) for vector in result.vectors], usage_of(result))


def _rerank_order(params: Mapping[str, Any], task_id: str, limits: Limits) -> Order:
    asked = read_params(params, _RerankParams, limits)
    return Order(asked.to_task(task_id, limits), {"top_n": asked.top_n or len(asked.documents)})


def _rerank_result(order: Order, accepted: Accepted, outputs: Sequence[Output]) -> RerankResult:
    result = result_of(outputs, Relevance)
    return RerankResult(ranking(result, int(order.notes["top_n"])), usage_of(result))


EMBEDDING_JOB = JobKind(_embedding_order, _embedding_result)
RERANK_JOB = JobKind(_rerank_order, _rerank_result)
