"""A model over several workers: the layers that each holds, and the ring that joins them."""

from typing import Literal

from msgspec import Struct


class BlockRange(Struct, frozen=True, order=True):
    """A half-open range of layers. One from 0 is a head."""

    start: int
    end: int


class Part(Struct, frozen=True):
    """What an engine that holds only some of a model's layers says of them."""

    layers: BlockRange
    of: int  # layers in the model
    tokens: int  # that its pages hold
    weights: str  # names the revision, dtype and quantisation. All of a ring must agree


class Peer(Struct, frozen=True):
    """Where a worker listens for hops."""

    host: str
    port: int
    pin: str  # of its certificate's key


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


class RingReport(Struct, frozen=True):
    """A member's view of its ring. A head is "closed" once a probe has come all the way round."""

    epoch: int
    state: Literal["joining", "closed", "broken"]
    suspect: int | None = None  # of a broken ring: the index of the member to route around
    problem: str | None = None
