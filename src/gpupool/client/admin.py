"""The SDK's calls that take the admin key."""

from collections.abc import Sequence
from datetime import datetime
from typing import TypedDict, Unpack

from gpupool.client.base import Base
from gpupool.client.session import segment
from gpupool.protocol.enrolment import Enrolled, Invite, InviteRequest
from gpupool.protocol.keys import (
    AUDIT_PATH,
    KEYS_PATH,
    USAGE_PATH,
    AuditEntry,
    Dimension,
    KeyRequest,
    KeyView,
    NewKey,
    UsageRow,
)
from gpupool.protocol.media import ModelType
from gpupool.protocol.pool import RegionQueue, WorkerView
from gpupool.protocol.pool_models import (
    MODELS_PATH,
    PLAN_PATH,
    UNLOAD_PATH,
    ModelName,
    ModelRequest,
    ModelView,
    PlanView,
)

_READING_SECONDS = 3600  # the server takes the checksums of a folder's files before it answers


class ModelOptions(TypedDict, total=False):
    """As the flags of `gpupool model add`."""

    alias: str | None
    type: ModelType | None
    revision: str | None
    quantization: str | None
    context: int | None
    keep_loaded: bool
    draft: str | None


class AdminCalls(Base):
    async def create_key(
        self,
        name: str | None = None,
        *,
        allow_guests: bool = False,
        requests_per_minute: int | None = None,
        max_concurrent: int | None = None,
        token_budget: int | None = None,
        models: str | Sequence[str] | None = None,
        expires_at: datetime | None = None,
    ) -> NewKey:
        """A key, whose secret no other reply holds. None means no limit."""
        if models is not None:
            models = (models,) if isinstance(models, str) else tuple(models)
        request = KeyRequest(
            name, allow_guests, requests_per_minute, max_concurrent, token_budget, models, _zoned(expires_at)
        )
        return await self._server.request("POST", KEYS_PATH, NewKey, body=request)

    async def keys(self) -> list[KeyView]:
        return await self._server.request("GET", KEYS_PATH, list[KeyView])

    async def revoke_key(self, key_id: str) -> KeyView:
        return await self._server.request("DELETE", f"{KEYS_PATH}/{segment(key_id)}", KeyView)

    async def create_invite(self, *, guest: bool = False, expires_in_seconds: int | None = None) -> Invite:
        """A token with which one machine can join."""
        request = (
            InviteRequest(guest) if expires_in_seconds is None else InviteRequest(guest, expires_in_seconds)
        )
        return await self._server.request("POST", "/api/v1/invites", Invite, body=request)

    async def workers(self) -> list[WorkerView]:
        """Every machine of the pool, offline ones too."""
        return await self._server.request("GET", "/api/v1/workers", list[WorkerView])

    async def queue(self) -> list[RegionQueue]:
        """What runs and what waits, by region."""
        return await self._server.request("GET", "/api/v1/queue", list[RegionQueue])

    async def revoke_worker(self, worker_id: str) -> Enrolled:
        """Put a machine out of the pool."""
        return await self._server.request("DELETE", f"/api/v1/workers/{segment(worker_id)}", Enrolled)

    async def add_model(self, model: str, **options: Unpack[ModelOptions]) -> PlanView:
        """Place a hub's model, or a folder on the server, on the workers. Adding it again changes it."""
        request = ModelRequest(model, **options)
        return await self._server.request(
            "POST", MODELS_PATH, PlanView, body=request, seconds=_READING_SECONDS
        )

    async def plan_model(self, model: str, **options: Unpack[ModelOptions]) -> PlanView:
        """Where `add_model` would place it, and how fast it would run."""
        request = ModelRequest(model, **options)
        return await self._server.request("POST", PLAN_PATH, PlanView, body=request, seconds=_READING_SECONDS)

    async def pool_models(self) -> list[ModelView]:
        """The models that were added or split by hand, with their parts, rings and gaps."""
        return await self._server.request("GET", MODELS_PATH, list[ModelView])

    async def unload_model(self, model: str) -> ModelName:
        """Free its memory once its requests have ended. The next request loads it again."""
        return await self._server.request("POST", UNLOAD_PATH, ModelName, body=ModelName(model))

    async def remove_model(self, model: str) -> ModelName:
        return await self._server.request("DELETE", MODELS_PATH, ModelName, query={"model": model})

    async def usage(
        self,
        group_by: Dimension | Sequence[Dimension] = ("key", "model"),
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[UsageRow]:
        """Requests and tokens, grouped by any of "key", "user", "model" and "lender"."""
        query = {"group_by": group_by if isinstance(group_by, str) else ",".join(group_by)}
        for name, moment in (("since", _zoned(since)), ("until", _zoned(until))):
            if moment:
                query[name] = moment.isoformat()
        return await self._server.request("GET", USAGE_PATH, list[UsageRow], query=query)

    async def audit_log(self, *, limit: int | None = None, before: int | None = None) -> list[AuditEntry]:
        """The admin's actions, newest first. For the next page, give the last one's id as `before`."""
        query = {"limit": limit, "before": before}
        return await self._server.request("GET", AUDIT_PATH, list[AuditEntry], query=query)


def _zoned(moment: datetime | None) -> datetime | None:
    """Python takes a time with no zone to be this machine's, and the server would take it to be UTC."""
    return moment.astimezone() if moment and moment.tzinfo is None else moment
