"""The admin's routes for inviting and revoking workers."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from fastapi import APIRouter, Request, Response

from gpupool.api.auth import AdminCaller
from gpupool.api.body import read_json
from gpupool.api.errors import json_response
from gpupool.api.openapi import request_body
from gpupool.protocol.enrolment import INVITE_SECONDS, Invite, InviteRequest, InviteToken
from gpupool.protocol.join_lines import JoinLines, System, shareable_mirrors
from gpupool.protocol.limits import Limits
from gpupool.server.bus import Presence
from gpupool.server.dispatch.pool import Pool
from gpupool.server.enrolment.roll import Enrolment
from gpupool.server.site import Site
from gpupool.transport.url import reach

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def enrolment_routes(enrolment: Enrolment, pool: Pool, site: Site, limits: Limits) -> APIRouter:
    router = APIRouter()

    @router.get("/api/v1/invites")
    async def list_invites(_: AdminCaller) -> Response:
        """Those that are neither used nor expired."""
        return json_response(await enrolment.open_invites())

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
        url, token = site.public_url, InviteToken(secret, site.public_pin)
        lines = JoinLines(url, token, model, mirrors := shareable_mirrors(os.environ))
        commands = {system: lines.installing(system) for system in get_args(System)}
        made = worker_id, str(token), guest, expires_at, url, model, mirrors.get("HF_ENDPOINT")
        return json_response(Invite(*made, mirrors, commands, _warning(url)))

    @router.delete("/api/v1/workers/{worker_id}")
    async def revoke_worker(worker_id: str, _: AdminCaller) -> Response:
        """Closes the worker's link, and refuses its token from now on."""
        return json_response(await enrolment.revoke(worker_id))

    return router


def _warning(url: str) -> str | None:
    match reach(url):
        case "loopback":
            return (
                f"{url} works only on the server's own machine. For others, start the server with "
                "`--host 0.0.0.0 --tls auto`, or with --public-url if a proxy or a tunnel leads to it."
            )
        case "private":
            return (
                f"{url} works only inside its own network. For a machine elsewhere, forward a port or use a "
                "tunnel, and start the server with --public-url. Or put both machines on one overlay network."
            )
        case _ if url.startswith("http:"):
            return f"{url} has no TLS, so others could alter what the line installs. Add `--tls auto`."
    return None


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
