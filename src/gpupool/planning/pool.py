"""The pool as the planner sees it."""

from collections.abc import Mapping

from msgspec import Struct

from gpupool.protocol.rings import BlockRange


class Link(Struct, frozen=True):
    round_trip: float  # seconds
    bytes_per_second: float  # outward: to the server, or from the first of a pair to the second
    inward: float | None = None  # None: the same


class Pace(Struct, frozen=True):
    bandwidth: float  # bytes of weights a second, in a step of one token
    flops: float  # in a prefill, at two for each weight and token


class Host(Struct, frozen=True):
    """A card, or a machine that has none."""

    id: str
    name: str
    free: int  # bytes for this model, with those that it already takes here
    on_card: bool = False
    pace: Pace | None = None  # None, here and below: not measured
    uplink: Link | None = None  # to the server
    region: str = ""
    reachable: bool = True  # False: hops to it are relayed
    guest: bool = False
    spill: int = 0  # bytes of RAM for what does not fit the card
    pinned: BlockRange | None = None  # by its owner. It holds these layers or none
    refusal: str | None = None  # why it may not be used
    worker: str | None = None  # the same for the cards of one machine


# What has been measured between peers, by their hosts' ids. None: the first cannot reach the second.
Links = Mapping[tuple[str, str], Link | None]


class Stage(Struct, frozen=True):
    """A whole model is one stage."""

    host: str
    layers: BlockRange
    bytes: int = 0  # for its weights and one full context
