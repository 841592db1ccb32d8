"""The admin's routes for keys, usage and the audit log."""

from datetime import datetime
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response

from gpupool.api.auth import AdminCaller
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.openapi import request_body
from gpupool.protocol.events import TaskError
from gpupool.protocol.keys import AUDIT_PATH, KEYS_PATH, USAGE_PATH, Dimension, KeyRequest
from gpupool.protocol.limits import Limits
from gpupool.server import audit
from gpupool.server.keys import report
from gpupool.server.keys.meter import Meter
from gpupool.server.keys.registry import Keys, unix_seconds
from gpupool.server.store.database import Database

_DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)
_DOWNLOAD = {"Content-Disposition": 'attachment; filename="usage.csv"'}


def key_routes(keys: Keys, meter: Meter, db: Database, limits: Limits) -> APIRouter:
    router = APIRouter()

    @router.post(KEYS_PATH, openapi_extra=request_body(KeyRequest))
    async def create_key(request: Request, _: AdminCaller) -> Response:
        """The reply holds the secret, as `key`. It is never shown again."""
        key = await keys.create(await read_json(request, KeyRequest, limits))
        return json_response(key, headers={"Cache-Control": "no-store"})

    @router.get(KEYS_PATH)
    async def list_keys(_: AdminCaller) -> Response:
        await meter.settle()
        return json_response(await keys.views())

    @router.delete(KEYS_PATH + "/{key_id}")
    async def revoke_key(key_id: str, _: AdminCaller) -> Response:
        return json_response(await keys.revoke(key_id))

    @router.get(USAGE_PATH)
    async def get_usage(
        _: AdminCaller,
        group_by: Annotated[list[str], Query(default_factory=lambda: _DIMENSIONS)],
        since: datetime | None = None,
        until: datetime | None = None,
        form: Annotated[Literal["json", "csv"], Query(alias="format")] = "json",
    ) -> Response:
        """Requests and tokens, grouped by any of `key`, `user`, `model` and `lender`."""
        by = _dimensions(group_by)
        start, end = (unix_seconds(moment) if moment else None for moment in (since, until))
        if start is not None and end is not None and start > end:
            raise TaskError("invalid_request", "`since` is later than `until`. Swap them.", "since")
        await meter.settle()
        rows = await db.read(lambda connection: report.totals(connection, by, start, end))
        if form == "csv":
            return Response(report.as_csv(rows, by), headers=_DOWNLOAD, media_type="text/csv")
        return json_response(rows)

    @router.get(AUDIT_PATH)
    async def get_audit_log(
        _: AdminCaller,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
    ) -> Response:
        """The admin's actions, newest first. For the next page, give the last entry's id as `before`."""
        return json_response(await db.read(lambda connection: audit.entries(connection, limit, before)))

    return router


def _dimensions(values: list[str]) -> list[Dimension]:
    asked = {name.strip() for value in values for name in value.split(",")} - {""}
    if not asked <= set(_DIMENSIONS):
        message = f"`group_by` takes any of {', '.join(_DIMENSIONS)}, with commas between."
        raise TaskError("invalid_request", message, "group_by")
    return [dimension for dimension in _DIMENSIONS if dimension in asked]
