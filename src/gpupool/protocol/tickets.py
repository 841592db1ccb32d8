"""Direct mode's bodies, and the signed tickets by which a server lets a key call one worker.

GET  /api/v1/jobs/direct/nearest?job_type=&model=   on the server -> `Nearest`
GET  /health                                        on the worker -> `DirectHealth`
GET  /status                                        on the worker -> `DirectStatus`
POST /inference                                     on the worker, `InferenceRequest` -> `InferenceReply`
"""

import base64
import hmac
import ipaddress
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gpupool.errors import GpupoolError
from gpupool.protocol.frames import ModelStatus, Status

NEAREST_PATH = "/api/v1/jobs/direct/nearest"
TICKET_SECONDS = 300
TICKET_PREFIX = "gpt-"

_SKEW_SECONDS = 300  # how far a worker's clock may be behind the server's
_URL = re.compile(
    r"https?://(?:(?P<name>[a-z0-9_-]+(?:\.[a-z0-9_-]+)*)|\[(?P<v6>[0-9a-f.]*:[0-9a-f:.]*)\])"
    r"(?::(?P<port>\d{1,5}))?(?:/[\w~-][\w.~-]*)*/?",
    re.ASCII | re.IGNORECASE,
)
_LONGEST_URL = 512

Activity = Literal["idle", "busy"]


class Nearest(Struct, frozen=True):
    worker_id: str
    direct_url: str  # with no slash at its end. Send it the ticket, and never the key
    ticket: str
    expires_in: float  # seconds. A request that began in time may run past it
    region: str
    models: tuple[str, ...]  # those of the worker's that the ticket may use


class DirectHealth(Struct, frozen=True):
    status: Literal["healthy"]
    worker_id: str
    worker_status: Activity
    supported_types: tuple[str, ...]


class Card(Struct, frozen=True):
    name: str
    memory_gb: float


class GPUInfo(Struct, frozen=True):
    count: int
    cards: tuple[Card, ...]


class DirectStatus(Struct, frozen=True):
    worker_id: str
    status: Activity
    supported_types: tuple[str, ...]
    current_job: str | None  # the id of the oldest running task
    running_jobs: int
    gpu_info: GPUInfo
    accepting_jobs: bool


class InferenceRequest(Struct, frozen=True, omit_defaults=True):
    """One job, done at once by this worker. Its `params` are those of the jobs API."""

    type: str
    params: dict[str, Any]
    timeout_seconds: Annotated[float, Meta(gt=0, le=10**7)] | None = None  # 300


class InferenceReply(Struct, frozen=True):
    success: bool
    result: dict[str, Any] | None  # as a job's
    error: str | None
    error_code: str | None
    processing_time_ms: int


class Ticket(Struct, frozen=True, array_like=True):
    worker_id: str
    key_id: str
    models: frozenset[str] | None  # as in `Caller`
    expires_at: float  # Unix seconds


class TicketError(GpupoolError):
    """A ticket is not good here and now."""


def sign_ticket(ticket: Ticket, secret: bytes) -> str:
    claims = base64.urlsafe_b64encode(msgspec.msgpack.encode(ticket)).decode()
    return f"{TICKET_PREFIX}{claims}.{_signature(claims, secret)}"


def read_ticket(text: str, secret: bytes, worker_id: str, now: float) -> Ticket:
    """Raises `TicketError`. Nothing is decoded until its signature has matched."""
    claims, _, signature = text.removeprefix(TICKET_PREFIX).partition(".")
    signed = text.isascii() and hmac.compare_digest(signature, _signature(claims, secret))
    ticket = msgspec.msgpack.decode(base64.urlsafe_b64decode(claims), type=Ticket) if signed else None
    if ticket is None or ticket.worker_id != worker_id:
        raise TicketError("The ticket is for another worker, or from before this one restarted.")
    if now >= ticket.expires_at:
        raise TicketError("The ticket has expired, by this worker's clock.")
    if ticket.expires_at > now + TICKET_SECONDS + _SKEW_SECONDS:
        raise TicketError("This worker's clock is far behind the server's, so it cannot honour tickets.")
    return ticket


def usable_models(status: Status, allowed: frozenset[str] | None) -> list[ModelStatus]:
    """The models that a worker can run for a ticket with these `models`."""
    return [
        model
        for model in status.models
        if model.state != "failed"
        and model.layers is None  # only the server knows who else is in a ring, and whom a key trusts
        and (allowed is None or allowed & {name.casefold() for name in model.names})
    ]


def url_reach(url: str) -> Literal["machine", "network"] | None:
    """From where a worker's direct URL can be called. None: it is no URL to send a client to.

    The grammar is narrow so that every client's parser finds the same host in it.
    """
    match = _URL.fullmatch(url) if len(url) <= _LONGEST_URL else None
    if not match or not 0 < int(match["port"] or 80) <= 65535:
        return None
    host = (match["name"] or match["v6"]).lower()
    ending = host.rpartition(".")[2]
    if match["name"] and not ending[0].isdigit():
        return "machine" if ending == "localhost" else "network"
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_unspecified or address.is_link_local or address.is_multicast:
        return None
    return "machine" if address.is_loopback else "network"


def _signature(claims: str, secret: bytes) -> str:
    return hmac.digest(secret, claims.encode(), "sha256").hex()
