"""The console's routes for every key's jobs and batches. The public routes show a key only its own."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from msgspec import Struct
from sqlalchemy import Connection, Select, Table, select

from gpupool.api.auth import AdminCaller
from gpupool.api.errors import json_response
from gpupool.api.service import Caller
from gpupool.protocol.batches import Batch
from gpupool.protocol.events import TaskError
from gpupool.protocol.jobs import JobStatus
from gpupool.server.batches import Batches
from gpupool.server.batches.tables import batches as batch_table
from gpupool.server.console.routes import PREFIX
from gpupool.server.jobs import Jobs
from gpupool.server.jobs.tables import jobs as job_table
from gpupool.server.keys import Keys

PAGE = 20

_Before = Annotated[int | None, Query(ge=1, lt=2**63, description="The `next` of the page before")]


class JobRow(Struct, frozen=True):
    """A job without its result, which may be megabytes. Times are Unix seconds."""

    id: str
    key_id: str
    type: str
    model: str
    status: JobStatus
    created_at: float
    started_at: float | None
    completed_at: float | None


class BatchRow(Struct, frozen=True):
    key_id: str
    batch: Batch


def work_routes(keys: Keys, jobs: Jobs, batches: Batches) -> APIRouter:
    router = APIRouter(prefix=PREFIX, tags=["console"])

    async def page(table: Table, query: Select[Any], before: int | None) -> tuple[list[Any], int | None]:
        """Newest first. Each row ends with its `seq`."""
        query = query.add_columns(table.c.seq).order_by(table.c.seq.desc()).limit(PAGE + 1)
        if before:
            query = query.where(table.c.seq < before)
        rows = await jobs.db.read(lambda connection: connection.execute(query).all())
        return list(rows[:PAGE]), rows[PAGE - 1].seq if rows[PAGE:] else None

    async def holder(key_id: str) -> Caller:
        return await keys.caller(key_id) or Caller(key_id)  # its work outlasts a key that was revoked

    async def owner(table: Table, name: str) -> Caller:
        def read(connection: Connection) -> str | None:
            found: str | None = connection.scalar(select(table.c.key_id).where(table.c.id == name))
            return found

        if "\0" in name or not (key_id := await jobs.db.read(read)):
            raise TaskError("not_found", f"There is no {name[:100]!r}. It may have been deleted.")
        return await holder(key_id)

    @router.get("/jobs")
    async def list_all_jobs(
        _: AdminCaller, status: JobStatus | None = None, before: _Before = None
    ) -> Response:
        query = select(*(job_table.c[name] for name in JobRow.__struct_fields__)).filter_by(lane="job")
        rows, more = await page(job_table, query.filter_by(status=status) if status else query, before)
        return json_response({"data": [JobRow(*row[:-1]) for row in rows], "next": more})

    @router.get("/jobs/{job_id}")
    async def get_any_job(job_id: str, _: AdminCaller) -> Response:
        return json_response(await jobs.get(await owner(job_table, job_id), job_id))

    @router.post("/jobs/{job_id}/cancel")
    async def cancel_any_job(job_id: str, _: AdminCaller) -> Response:
        return json_response(await jobs.cancel(await owner(job_table, job_id), job_id, purge=False))

    @router.get("/batches")
    async def list_all_batches(_: AdminCaller, before: _Before = None) -> Response:
        rows, more = await page(batch_table, select(batch_table.c.id, batch_table.c.key_id), before)
        data = [BatchRow(row.key_id, await batches.get(await holder(row.key_id), row.id)) for row in rows]
        return json_response({"data": data, "next": more})

    @router.get("/batches/{batch_id}/results")
    async def any_batch_results(batch_id: str, _: AdminCaller) -> Response:
        lines = await batches.results(await owner(batch_table, batch_id), batch_id)
        return StreamingResponse(lines, media_type="application/jsonl")

    @router.post("/batches/{batch_id}/cancel")
    async def cancel_any_batch(batch_id: str, _: AdminCaller) -> Response:
        return json_response(await batches.cancel(await owner(batch_table, batch_id), batch_id))

    @router.post("/batches/{batch_id}/retry")
    async def retry_any_batch(batch_id: str, _: AdminCaller) -> Response:
        return json_response(await batches.retry(await owner(batch_table, batch_id), batch_id))

    return router
