"""The jobs API's bodies, and what a job of each type asks and gives. Null always means absent.

POST   /api/v1/jobs        `JobRequest`, and an `Idempotency-Key` header if wanted -> `Job`
POST   /api/v1/jobs/sync   the same, answered when the job has ended
GET    /api/v1/jobs        `?status=&limit=&after=JOB_ID`, newest first -> `JobList`
GET    /api/v1/jobs/{id}   -> `Job`. `?wait=SECONDS` holds the reply until it ends, for that long at most
DELETE /api/v1/jobs/{id}   cancels it unless it has ended -> `Job`. `?purge=true` erases it too

A job that failed is still a 200: see its `status` and `error`.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpupool.protocol.events import Accepted, FinishReason, Output
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.orders import JobKind, Order, read_params
from gpupool.protocol.tasks import GenerateTask

JobStatus = Literal["queued", "running", "completed", "failed", "cancelled"]
Region = Annotated[str, Meta(min_length=1, max_length=128, pattern=r"^[^\x00-\x1f]*$")]


_LLM_PARAMS = (
    *("messages", "model", "max_tokens", "temperature", "top_p", "top_k", "min_p", "stop", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "ignore_eos"),
)
_LLM_DEFAULTS = {"top_p": 0.9, "top_k": 50}
_LLM_MAX_TOKENS = 2048


class JobRequest(Struct, frozen=True, omit_defaults=True):
    """Work to be done when a machine has room."""

    type: str
    params: dict[str, Any]
    priority: Annotated[int, Meta(ge=-(10**9), le=10**9)] | None = None  # 0. Higher goes first
    region: Region | None = None
    preferred_region: Region | None = None  # another name for `region`
    allow_cross_region: bool | None = None  # true
    timeout_seconds: Annotated[float, Meta(gt=0, le=10**7)] | None = None  # from the start of a run


class JobError(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None


class Job(Struct, frozen=True, kw_only=True):
    job_id: str
    type: str
    model: str
    status: JobStatus
    priority: int
    result: dict[str, Any] | None = None  # of an `llm` job, an `LLMResult`
    error: JobError | None = None
    worker_id: str | None = None
    region: str | None = None  # of its worker; until it has one, the region asked for
    attempts: int = 0  # how often it has been started
    created_at: datetime
    started_at: datetime | None = None
    completed_at: datetime | None = None
    queue_position: int | None = None  # while queued. 1 is next, of this key's jobs for the model
    estimated_wait_seconds: float | None = None  # while queued, if there is anything to go by
    waiting_reason: str | None = None  # while queued, if it cannot start now

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")


class JobList(Struct, frozen=True):
    data: list[Job]
    has_more: bool


class LLMUsage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int


class LLMResult(Struct, frozen=True, omit_defaults=True):
    response: str
    finish_reason: FinishReason
    usage: LLMUsage
    reasoning: str = ""  # what a thinking model wrote before its answer


def llm_task(
    params: Mapping[str, Any], task_id: str, cache_salt: str, limits: Limits, default_model: str | None
) -> GenerateTask:
    """Params are read as the chat route reads a body, but with the defaults of a job."""
    if not isinstance(params, Mapping):
        raise invalid(None, f"Give the params as a dict with `messages`, not a {type(params).__name__}.")
    given = {key: value for key, value in params.items() if value is not None}
    named = {"model": default_model} if default_model else {}
    request = read_params(_LLM_DEFAULTS | named | given, ChatRequest, limits, _LLM_PARAMS)
    return replace(request.to_task(task_id, cache_salt, limits), default_max_tokens=_LLM_MAX_TOKENS)


def llm_result(accepted: Accepted, outputs: Iterable[Output]) -> LLMResult:
    """`outputs` are all of a finished task's."""
    deltas = [delta for output in outputs for delta in output.deltas]
    last = deltas[-1]
    assert last.finish is not None
    prompt = last.prompt_tokens or len(accepted.prompts[0])
    completion = sum(len(delta.tokens) for delta in deltas)
    usage = LLMUsage(prompt, completion, prompt + completion, last.cached)
    text, reasoning = "".join(each.text for each in deltas), "".join(each.reasoning for each in deltas)
    return LLMResult(text, last.finish, usage, reasoning)


LLM_JOB = JobKind(
    lambda params, task_id, limits: Order(llm_task(params, task_id, "", limits, None)),
    lambda order, accepted, outputs: llm_result(accepted, outputs),
)
