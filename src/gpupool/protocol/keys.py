"""What the routes for keys, usage and the audit log take and give."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

KEYS_PATH = "/api/v1/keys"
USAGE_PATH = "/api/v1/usage"
AUDIT_PATH = "/api/v1/audit"

_Limit = Annotated[int, Meta(ge=1, le=2**53)]
_Name = Annotated[str, Meta(max_length=200)]
_Models = Annotated[
    tuple[Annotated[str, Meta(min_length=1, max_length=1024)], ...], Meta(min_length=1, max_length=256)
]

Dimension = Literal["key", "user", "model", "lender"]


class KeyRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A key to make. Null means no limit. An unknown field is refused: it may be a misspelt limit."""

    name: _Name | None = None
    allow_guests: bool | None = None
    requests_per_minute: _Limit | None = None
    max_concurrent: _Limit | None = None
    token_budget: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    models: _Models | None = None
    expires_at: datetime | float | None = None  # in UTC unless it has an offset; or Unix seconds


class KeyView(Struct, frozen=True):
    """A key, without its secret."""

    id: str
    name: str
    status: Literal["active", "expired", "revoked"]
    allow_guests: bool
    requests_per_minute: int | None
    max_concurrent: int | None
    token_budget: int | None
    tokens_used: int
    models: tuple[str, ...] | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class NewKey(KeyView, frozen=True):
    """The only reply that ever holds the secret."""

    key: str


class UsageRow(Struct, frozen=True, kw_only=True):
    """One group's totals. What the report is not grouped by is null."""

    key_id: str | None = None
    key_name: str | None = None
    user: str | None = None
    model: str | None = None
    worker_id: str | None = None
    worker_name: str | None = None
    requests: int
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class AuditEntry(Struct, frozen=True):
    id: int
    at: datetime
    action: str  # such as "key.create"
    subject: str  # the id of what was acted on
