"""Which card a model loads on, how much memory it may take, and which models make way for it. No I/O."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct

from gpupool.protocol.assignments import Card
from gpupool.protocol.lanes import LIVE_USE, Lane
from gpupool.protocol.media import ModelType

Name = TypeVar("Name")

QUEUED_TURN = 300.0  # seconds for which queued work keeps its model from other queued work


class Space(Struct, frozen=True, tag="space"):
    """The memory on offer while no engine runs. A machine with no card has one: its RAM."""

    free: dict[int, int]  # by card: the bytes that one engine could use for weights and KV pages
    overhead: int  # what each further engine costs its card, beside its weights and pages
    cap: int | None  # the owner's, on all the weights and pages together
    ram: int  # free for layers that spill
    greedy: bool  # whether an engine, unless held to its share, takes all that there is for its pages
    on_card: bool = False
    cards: tuple[Card, ...] = ()  # with their speeds, which are measured only on request
    types: tuple[ModelType, ...] = ()  # whose engines are installed


class Claim(NamedTuple):
    """What a model asks for."""

    bytes: int
    card: int | None = None  # None: any
    appetite: float = 1.0  # how much it takes of its even part of what is spare, for more KV pages


class Share(NamedTuple):
    card: int
    bytes: int


class Tenant(NamedTuple):
    """A model that holds a share. Times are seconds ago."""

    share: Share
    leaving: bool = False
    arriving: bool = False  # it is loading, or the request that asked for it has yet to come
    busy: bool = False
    loaded: float = math.inf
    used: float = math.inf
    used_live: float = math.inf
    keeps: int | None = None  # bytes, if it must stay loaded: it goes only to come back with as few as these


def place(claim: Claim, others: Sequence[Claim], held: Sequence[Share], space: Space) -> Share | None:
    """The share for a model, if it fits beside those `held`.

    `others` are the models not yet loaded. Room is kept for those that fit too, and the rest is divided
    evenly, for KV pages. One that fits nowhere gets all of the largest card, once it is empty.
    """
    if not claim.bytes:  # it runs on another server
        return Share(next(iter(space.free)), 0)
    held, others = [each for each in held if each.bytes], [each for each in others if each.bytes]
    cap = math.inf if space.cap is None else space.cap
    free, allowed = dict(space.free), cap - sum(share.bytes for share in held)
    for share in held:
        free[share.card] -= share.bytes + space.overhead
    placed: list[Share] = []
    for each in (claim, *others):
        cards = [card for card in free if each.card in (None, card)]
        size = int(min(each.bytes, max((space.free[card] for card in cards), default=0), cap))
        if size <= allowed and (roomy := [card for card in cards if size <= free[card]]):
            crowd = Counter(share.card for share in (*held, *placed))  # neighbours share the card's speed too
            card = min(roomy, key=lambda number: (crowd[number], -free[number]))
            placed.append(Share(card, size))
            free[card] -= size + space.overhead
            allowed -= size
        elif not placed:
            return None
    card, size = placed[0]
    if not space.greedy:
        return Share(card, size)
    neighbours = Counter(share.card for share in placed)[card]
    spare = min((free[card] + space.overhead) / neighbours, allowed / len(placed))
    return Share(card, size + int(claim.appetite * spare))


def fits_without(claim: Claim, gone: Collection[Name], tenants: Mapping[Name, Tenant], space: Space) -> bool:
    held = [tenant.share for name, tenant in tenants.items() if name not in gone]
    for name in gone:
        share, keeps = tenants[name].share, tenants[name].keeps
        if keeps is not None:
            held.append(Share(share.card, min(keeps, share.bytes)))
    return place(claim, (), held, space) is not None


def make_way(claim: Claim, lane: Lane, tenants: Mapping[Name, Tenant], space: Space) -> list[Name] | None:
    """Which models must go so that another fits, least recently used first. None if too few may go."""

    def turn(name: Name) -> tuple[bool, bool, float]:
        return not tenants[name].leaving, tenants[name].keeps is not None, -tenants[name].used

    going = sorted((name for name, tenant in tenants.items() if _may_go(tenant, lane)), key=turn)
    if not fits_without(claim, going, tenants, space):
        return None
    for name in going[::-1]:  # spare each that can be spared, the most recently used first
        if fits_without(claim, rest := [each for each in going if each != name], tenants, space):
            going = rest
    return going


def _may_go(tenant: Tenant, lane: Lane) -> bool:
    if tenant.leaving:
        return True
    if tenant.arriving:
        return False
    if lane == "live":
        return True
    return tenant.used_live >= LIVE_USE and (not tenant.busy or tenant.loaded >= QUEUED_TURN)
