"""The admin's routes for inviting and revoking workers."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fastapi import APIRouter, Request, Response

from gpupool.api.auth import AdminCaller
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.openapi import request_body
from gpupool.protocol.enrolment import INVITE_SECONDS, Invite, InviteRequest, InviteToken, shareable_mirror
from gpupool.protocol.limits import Limits
from gpupool.server.bus import Presence
from gpupool.server.dispatch.pool import Pool
from gpupool.server.enrolment.roll import Enrolment
from gpupool.server.site import Site

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def enrolment_routes(enrolment: Enrolment, pool: Pool, site: Site, limits: Limits) -> APIRouter:
    router = APIRouter()

    @router.post("/api/v1/invites", openapi_extra=request_body(InviteRequest))
    async def create_invite(request: Request, _: AdminCaller) -> Response:
        """Its `token` joins one machine. The body may be left out."""
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        wanted = await read_json(request, InviteRequest, limits) if has_body else InviteRequest()
        members = {worker.id for worker in await enrolment.workers() if not worker.guest}
        model = _usual_model(worker for worker in pool.workers if worker.worker in members)
        if any(each.added_at for each in pool.catalogue.models):
            model = None  # a worker that names a model takes none of the pool's
        guest, expires_at = (
            bool(wanted.guest),
            int(time.time()) + (wanted.expires_in_seconds or INVITE_SECONDS),
        )
        worker_id, secret = await enrolment.invite(guest, expires_at)
        token = str(InviteToken(secret, site.public_pin))
        mirror = shareable_mirror(os.environ.get("HF_ENDPOINT", ""))
        return json_response(Invite(worker_id, token, guest, expires_at, site.public_url, model, mirror))

    @router.delete("/api/v1/workers/{worker_id}")
    async def revoke_worker(worker_id: str, _: AdminCaller) -> Response:
        """Closes the worker's link, and refuses its token from now on."""
        return json_response(await enrolment.revoke(worker_id))

    return router


def _usual_model(workers: Iterable[Presence]) -> str | None:
    """The chat model from a hub that most of them serve whole."""
    counts = Counter(
        model.model
        for worker in workers
        for model in worker.status.models
        if model.type == "llm" and not model.layers
        if model.state != "failed" and _HUB_ID.fullmatch(model.model) and not Path(model.model).exists()
    )
    return max(counts, key=counts.__getitem__, default=None)
