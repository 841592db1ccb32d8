"""Every type of job. The server's queue, a worker's direct API and `inference()` all read this table."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from gpupool.protocol import embeddings, images, jobs, speech, vision
from gpupool.protocol.limits import Limits
from gpupool.protocol.media import ModelType
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.orders import JobKind, Order

JOB_KINDS: dict[ModelType, JobKind] = {
    "llm": jobs.LLM_JOB,
    "vision": vision.VISION_JOB,
    "image_gen": images.IMAGE_JOB,
    "whisper": speech.SPEECH_JOB,
    "embedding": embeddings.EMBEDDING_JOB,
    "rerank": embeddings.RERANK_JOB,
}


def job_type(name: str) -> ModelType:
    for known in JOB_KINDS:
        if name == known:
            return known
    raise invalid("type", f"{name[:64]!r} is not a type of job here. They are: {', '.join(JOB_KINDS)}.")


def means_default(kind: ModelType, params: Mapping[str, Any]) -> bool:
    """Whether a job's `model` stands for the only one of its type, if there is just one."""
    return kind == "whisper" and params.get("model") == speech.OPENAI_MODEL


def job_order(
    kind: ModelType,
    params: Mapping[str, Any],
    task_id: str,
    cache_salt: str,
    limits: Limits,
    default_model: str | None,
) -> Order:
    if not isinstance(params, Mapping):
        raise invalid(None, f"Give the params as a dict, not a {type(params).__name__}.")
    named = {"model": default_model} if default_model else {}
    given = {key: value for key, value in params.items() if value is not None}
    merged = given | named if means_default(kind, params) else named | given
    order = JOB_KINDS[kind].order(merged, task_id, limits)
    return replace(order, task=replace(order.task, cache_salt=cache_salt))
