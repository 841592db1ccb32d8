"""The SDK's calls for jobs. A job type is one method, which names its params and the type of its result."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

import msgspec

from gpupool.client.base import Base
from gpupool.client.errors import JobFailedError
from gpupool.client.session import segment
from gpupool.client.waiting import Deadline, until_ended
from gpupool.protocol.jobs import Job, JobList, JobRequest, JobStatus, LLMResult
from gpupool.protocol.tickets import Nearest

T = TypeVar("T")

_JOBS = "/api/v1/jobs"
_HOLD_SECONDS = 20.0  # within any proxy's patience
_WATCHED_HOLD_SECONDS = 1.0


class RunOptions(TypedDict, total=False):
    """The keywords of `run`."""

    priority: int | None
    region: str | None
    allow_cross_region: bool | None
    timeout_seconds: float | None
    idempotency_key: str | None
    direct: bool
    timeout: float | None


def result_of(job: Job) -> dict[str, Any]:
    """The result of a job that has ended, if it has one."""
    if job.result is not None:
        return job.result
    if job.status == "failed" and job.error:
        raise JobFailedError(f"{job.job_id} failed: {job.error.message}", job.error.code, job.job_id)
    raise JobFailedError(f"{job.job_id} was cancelled.", "cancelled", job.job_id)


class JobCalls(Base):
    async def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        **options: Unpack[RunOptions],
    ) -> LLMResult:
        """Run an `llm` job on OpenAI's chat messages, or on one message from the user."""
        params = {
            "messages": [{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
            "model": model,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "stop": stop,
            "seed": seed,
        }
        return await self._run_as(LLMResult, "llm", params, options)

    async def run(
        self,
        job_type: str,
        params: Mapping[str, Any],
        *,
        priority: int | None = None,
        region: str | None = None,
        allow_cross_region: bool | None = None,
        timeout_seconds: float | None = None,
        idempotency_key: str | None = None,
        direct: bool = False,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> dict[str, Any]:
        """Submit a job, wait for it, and give its result. With `direct`, first try the nearest worker."""
        deadline = Deadline(timeout)
        request = _request(job_type, params, priority, region, allow_cross_region, timeout_seconds)
        if direct and (result := await self._direct.run(request, deadline)) is not None:
            return result
        job = await self._submit(request, idempotency_key)
        return result_of(await self._wait(job.job_id, deadline, None))

    async def submit(
        self,
        job_type: str,
        params: Mapping[str, Any],
        *,
        priority: int | None = None,
        region: str | None = None,
        allow_cross_region: bool | None = None,
        timeout_seconds: float | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        """Queue a job. Calls with the same `idempotency_key` make one job. By default each has its own."""
        request = _request(job_type, params, priority, region, allow_cross_region, timeout_seconds)
        return await self._submit(request, idempotency_key)

    async def get(self, job_id: str) -> Job:
        return await self._server.request("GET", f"{_JOBS}/{segment(job_id)}", Job)

    async def wait(
        self,
        job_id: str,
        *,
        timeout: float | None = None,  # noqa: ASYNC109
        progress: Callable[[Job], object] | None = None,
    ) -> Job:
        """The job once it has ended, in any way. `progress` sees it about once a second until then."""
        return await self._wait(job_id, Deadline(timeout), progress)

    async def cancel(self, job_id: str, *, purge: bool = False) -> Job:
        """Cancel a job unless it has ended. `purge` also erases it."""
        query = {"purge": purge or None}
        return await self._server.request("DELETE", f"{_JOBS}/{segment(job_id)}", Job, query=query)

    async def jobs(
        self, *, status: JobStatus | None = None, limit: int | None = None, after: str | None = None
    ) -> list[Job]:
        """This key's jobs, newest first. For the next page, give the last one's id as `after`."""
        query = {"status": status, "limit": limit, "after": after}
        return (await self._server.request("GET", _JOBS, JobList, query=query)).data

    async def nearest(
        self, job_type: str = "llm", *, model: str | None = None, region: str | None = None
    ) -> Nearest:
        """A worker that takes direct calls, with a ticket for it."""
        return await self._direct.nearest(job_type, model, region)

    async def _run_as(
        self, result: type[T], job_type: str, params: Mapping[str, Any], options: RunOptions
    ) -> T:
        try:
            return msgspec.convert(await self.run(job_type, params, **options), result)
        except msgspec.ValidationError as error:
            raise self._server.foreign(error) from None

    async def _submit(self, request: JobRequest, idempotency_key: str | None) -> Job:
        once = idempotency_key or uuid.uuid4().hex
        return await self._server.request("POST", _JOBS, Job, body=request, idempotency_key=once)

    async def _wait(self, job_id: str, deadline: Deadline, progress: Callable[[Job], object] | None) -> Job:
        server, path = self._server, f"{_JOBS}/{segment(job_id)}"

        async def look() -> Job:
            hold = round(min(deadline.left, _WATCHED_HOLD_SECONDS if progress else _HOLD_SECONDS), 3)
            seconds = deadline.allow(hold + server.timeout)
            return await server.request("GET", path, Job, query={"wait": hold}, seconds=seconds, retry=False)

        return await until_ended(server.wire, job_id, look, deadline, progress)


def _request(
    job_type: str,
    params: Mapping[str, Any],
    priority: int | None,
    region: str | None,
    allow_cross_region: bool | None,
    timeout_seconds: float | None,
) -> JobRequest:
    return JobRequest(
        job_type,
        {name: value for name, value in params.items() if value is not None},
        priority=priority,
        region=region,
        allow_cross_region=allow_cross_region,
        timeout_seconds=timeout_seconds,
    )
