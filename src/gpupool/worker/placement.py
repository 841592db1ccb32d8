"""Which card a model loads on, how much memory it may take, and which models make way for it. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpupool.protocol.lanes import Lane

LIVE_USE = 60.0  # seconds after a live request for which its model still counts as in live use
QUEUED_TURN = 300.0  # seconds for which queued work keeps its model from other queued work


class Space(Struct, frozen=True, tag="space"):
    """The memory on offer while no engine runs. A machine with no card has one: its RAM."""

    free: dict[int, int]  # by card: the bytes that one engine could use for weights and KV pages
    overhead: int  # what each further engine costs its card, beside its weights and pages
    cap: int | None  # the owner's, on all the weights and pages together
    ram: int  # free for layers that spill
    greedy: bool  # whether an engine, unless held to its share, takes all that there is for its pages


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


def place(need: int, others: Sequence[int], held: Sequence[Share], space: Space) -> Share | None:
    """The share for a model that needs so many bytes, if it fits beside those `held`.

    `others` are the needs of the models not yet loaded. Room is kept for those that fit too, and the rest
    is divided evenly, for KV pages. One that fits nowhere gets all of the largest card, once it is empty.
    """
    cap = math.inf if space.cap is None else space.cap
    whole = int(min(max(space.free.values()), cap))
    free, allowed = dict(space.free), cap - sum(share.bytes for share in held)
    for share in held:
        free[share.card] -= share.bytes + space.overhead
    placed: list[Share] = []
    for size in (min(each, whole) for each in (need, *others)):
        if size <= allowed and (roomy := [card for card in free if size <= free[card]]):
            crowd = Counter(share.card for share in (*held, *placed))  # neighbours share the card's speed too
            card = min(roomy, key=lambda each: (crowd[each], -free[each]))
            placed.append(Share(card, size))
            free[card] -= size + space.overhead
            allowed -= size
        elif not placed:
            return None
    card, size = placed[0]
    if not space.greedy:
        return Share(card, size)
    neighbours = Counter(share.card for share in placed)[card]
    return Share(card, size + int(min((free[card] + space.overhead) / neighbours, allowed / len(placed))))


def make_way(need: int, lane: Lane, tenants: Mapping[str, Tenant], space: Space) -> list[str] | None:
    """Which models must go so that another fits, least recently used first. None if too few may go."""

    def fits(without: Sequence[str]) -> bool:
        held = [tenant.share for name, tenant in tenants.items() if name not in without]
        return place(need, (), held, space) is not None

    movable = [name for name, tenant in tenants.items() if _may_go(tenant, lane)]
    going = sorted(movable, key=lambda name: (not tenants[name].leaving, -tenants[name].used))
    if not fits(going):
        return None
    for name in going[::-1]:  # spare each that can be spared, the most recently used first
        if fits(rest := [each for each in going if each != name]):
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
