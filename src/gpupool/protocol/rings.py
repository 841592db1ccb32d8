"""A model over several workers: the layers that each holds, and the ring that joins them."""

import hmac
import struct
from typing import Annotated, Literal

from msgspec import Meta, Struct

HOP_BYTES = 63 * 1024  # at most. A larger step is cut into several, each of which is one piece on a link
ECHO_BYTES = 1024 * 1024  # at most
# A hop begins with its epoch, its kind, and how many pieces of steps its sender sent before it.
HOP_HEADER = struct.Struct("<QBQ")

_Layer = Annotated[int, Meta(ge=0, le=10**6)]
_Name = Annotated[str, Meta(max_length=256)]


class BlockRange(Struct, frozen=True, order=True):
    """A half-open range of layers. One from 0 is a head."""

    start: _Layer
    end: _Layer


class Part(Struct, frozen=True):
    """What an engine that holds only some of a model's layers says of them."""

    layers: BlockRange
    of: _Layer  # layers in the model
    tokens: Annotated[int, Meta(ge=1, le=2**40)]  # that its pages hold
    weights: _Name  # names the revision, dtype and quantisation. All of a ring must agree
    seats: Annotated[int, Meta(ge=1)] | None = None  # the owner's limit on sequences, which the worker adds


class Peer(Struct, frozen=True):
    """Where a worker listens for hops."""

    host: _Name
    port: Annotated[int, Meta(ge=1, le=65535)]
    pin: _Name  # of its certificate's key


class Member(Struct, frozen=True):
    worker: str
    name: str
    guest: bool
    part: Part
    peer: Peer | None  # None: hops reach it by relay


class Ring(Struct, frozen=True):
    """Any change of members, or a member's restart, makes a new ring with a higher epoch."""

    epoch: int
    members: tuple[Member, ...]  # in layer order
    secret: bytes  # a hop's credential, known to the members alone

    def inlet(self, index: int) -> str:
        """Names the way into a member, and is the credential for it."""
        return hmac.new(self.secret, f"{self.epoch} {index}".encode(), "sha256").hexdigest()[:32]


class RingReport(Struct, frozen=True):
    """A member's view of its ring. A head is "closed" once a probe has come all the way round."""

    epoch: int
    state: Literal["joining", "closed", "broken"]
    suspect: _Layer | None = None  # of a broken ring: the index of the member to route around
    problem: Annotated[str, Meta(max_length=2048)] | None = None


class Hop(Struct, frozen=True, tag="hop"):
    """Bytes from one member's engine to the next one's, between peers or by way of the server."""

    inlet: str
    data: Annotated[bytes, Meta(max_length=HOP_BYTES)]


def is_step(hop: bytes) -> bool:
    """Whether it is a piece of a step. Any other hop is a bare header, and only a sign of life."""
    return len(hop) > HOP_HEADER.size


class Ping(Struct, frozen=True, tag="ping"):
    """Measures a link. Answered by a `Pong` of `wanted` bytes."""

    number: int
    wanted: Annotated[int, Meta(ge=0, le=ECHO_BYTES)] = 0
    filler: bytes = b""


class Pong(Struct, frozen=True, tag="pong"):
    number: int
    filler: bytes = b""


class Reach(Struct, frozen=True):
    """What a worker has measured of the way to its server, or straight to a peer."""

    round_trip: Annotated[float, Meta(ge=0, le=3600)]  # seconds
    up: Annotated[float, Meta(ge=1, le=1e15)]  # bytes a second, from this worker
    down: Annotated[float, Meta(ge=1, le=1e15)]


class Reaches(Struct, frozen=True):
    server: Reach | None = None  # None: not measured yet
    # By worker id, those that it has dialled. None: the peer cannot be reached, so hops to it are relayed.
    peers: Annotated[dict[_Name, Reach | None], Meta(max_length=256)] = {}
