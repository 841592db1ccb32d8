"""The routes of `/api/v1/jobs`."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from gpupool.api.auth import CurrentCaller
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.openapi import request_body
from gpupool.api.reply import while_connected
from gpupool.protocol.jobs import JobRequest, JobStatus
from gpupool.server.jobs.idempotency import IdempotencyKey
from gpupool.server.jobs.service import Jobs

Wait = Annotated[float | None, Query(ge=0, le=10**7, description="The most seconds to wait for its end")]


def job_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/api/v1/jobs")

    @router.post("", openapi_extra=request_body(JobRequest))
    async def submit_job(
        request: Request, caller: CurrentCaller, idempotency_key: IdempotencyKey = None
    ) -> Response:
        """Answers once the job is on the disk."""
        body = await read_json(request, JobRequest, jobs.limits)
        return json_response(await jobs.submit(caller, body, idempotency_key))

    @router.post("/sync", openapi_extra=request_body(JobRequest))
    async def run_job(
        request: Request, caller: CurrentCaller, idempotency_key: IdempotencyKey = None, wait: Wait = None
    ) -> Response:
        """Submits a job, and answers once it has ended. Hanging up ends the wait, but not the job."""
        job = await jobs.submit(caller, await read_json(request, JobRequest, jobs.limits), idempotency_key)
        return json_response(await while_connected(request, jobs.wait(caller, job.job_id, wait)))

    @router.get("")
    async def list_jobs(
        caller: CurrentCaller,
        status: JobStatus | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        after: str | None = None,
    ) -> Response:
        return json_response(await jobs.page(caller, limit, after, status))

    @router.get("/{job_id}")
    async def get_job(request: Request, job_id: str, caller: CurrentCaller, wait: Wait = None) -> Response:
        if wait:
            return json_response(await while_connected(request, jobs.wait(caller, job_id, wait)))
        return json_response(await jobs.get(caller, job_id))

    @router.delete("/{job_id}")
    async def cancel_job(job_id: str, caller: CurrentCaller, purge: bool = False) -> Response:
        """Cancels a job that has not ended. `purge` erases it too."""
        return json_response(await jobs.cancel(caller, job_id, purge=purge))

    return router
