"""Invites, and what a machine and a server say when the machine joins or leaves.

Joining and leaving use WebSockets, as the link does. So an invite is spent only once the machine has shown
that its link can get through, and that it speaks the server's version.
"""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

from gpupool.errors import GpupoolError
from gpupool.protocol.assignments import Label

JOIN_PATH = "/api/v1/join"
LEAVE_PATH = "/api/v1/leave"
INVITE_PREFIX = "gpi-"
WORKER_ID = re.compile(r"w-[0-9a-f]{12}")
_DAY = 24 * 3600
INVITE_SECONDS = 7 * _DAY
_TOKEN = re.compile(rf"({INVITE_PREFIX}[\w-]{{43}})(?:\.([\w-]{{43}}))?", re.ASCII)
_MIRROR = re.compile(r"(https?://)(?:[^/?#]*@)?([^\s?#@]+)(?:[?#][^@]*)?")


@dataclass(frozen=True)
class InviteToken:
    """Written `SECRET`, or `SECRET.PIN` where the server's certificate is pinned."""

    secret: str = field(repr=False)
    pin: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _TOKEN.fullmatch(text.strip()):
            return cls(match[1], match[2])
        raise GpupoolError(
            f"--join was not given a whole invite. Copy all of the word that starts with {INVITE_PREFIX} "
            "from the output of `gpupool invite`."
        )

    def __str__(self) -> str:
        return f"{self.secret}.{self.pin}" if self.pin else self.secret


class InviteRequest(Struct, frozen=True):
    guest: bool | None = False
    expires_in_seconds: Annotated[int, Meta(ge=1, le=365 * _DAY)] | None = None  # None: `INVITE_SECONDS`


class Invite(Struct, frozen=True):
    worker_id: str  # that the machine will have. Revoking it withdraws an invite that is still unused
    token: str
    guest: bool
    expires_at: int  # Unix seconds
    url: str  # by which the machine should reach the server
    model: str | None  # a hub model that the pool serves
    hf_endpoint: str | None  # the server's model mirror
    mirrors: dict[str, str] = {}  # that one and those of packages, by their variables
    commands: dict[str, str] = {}  # the line that installs gpupool and joins, for linux, macos and windows
    warning: str | None = None  # if `url` will not serve every machine


class Enrolled(Struct, frozen=True):
    """A worker that may link. Its name and region are the last that it reported."""

    id: str
    name: str
    region: str
    guest: bool


class OpenInvite(Struct, frozen=True):
    """An invite that could still join a machine, without its token."""

    worker_id: str
    guest: bool
    expires_at: float  # Unix seconds


class Join(Struct, frozen=True):
    """The machine chooses its token, so that it can ask again if the reply is lost."""

    token: Annotated[str, Meta(pattern=r"\A[!-~]{32,200}\Z")]
    name: Label
    region: Label


class Joined(Struct, frozen=True, tag="joined"):
    worker_id: str
    guest: bool


class Refusal(Struct, frozen=True, tag="refusal"):
    code: Literal["invalid_invite", "unknown_worker", "revoked", "unavailable"]
    message: str


def shareable_mirror(endpoint: str) -> str | None:
    """A value of HF_ENDPOINT without the parts that can hold a credential, if it is a URL at all."""
    match = _MIRROR.fullmatch(endpoint.strip())
    return match[1] + match[2].rstrip("/") if match else None
