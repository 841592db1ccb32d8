"""Divides memory between weights and KV pages, and layers between the card and RAM."""

from dataclasses import dataclass

from gpupool.errors import ModelError
from gpupool.modelspec.spec import ModelSpec
from gpupool.runtime.options import LoadOptions
from gpupool.runtime.pages import pages_for
from gpupool.runtime.step import PAGE_SIZE
from gpupool.runtime.tiers.moves import BACKLOG_BYTES

GIB = 2**30
USEFUL_CONTEXT = 4096  # tokens. The context shrinks this far before any layer leaves the card
LEAST_CONTEXT = 256
RAM_SHARE = 4  # with no cap set, KV pages take a quarter of the spare RAM, or one context if that is more
TIER_SHARE = 8  # beside a card the RAM tier takes an eighth of it, or as much as the card's pages if less


@dataclass(frozen=True)
class Room:
    """The bytes that weights and pages may take. `card` is None on a CPU."""

    card: int | None
    ram: int


@dataclass(frozen=True)
class MemoryPlan:
    card_layers: int  # the first of the layers. The rest are in RAM
    pages: int
    context: int
    ram_tier: int = 0  # bytes
    backlog: int = 0  # bytes, for pages that wait for the disk


def plan_memory(
    spec: ModelSpec, width: int, room: Room, options: LoadOptions, layers: range | None = None
) -> MemoryPlan:
    """`width` is the bytes in an unquantised weight. Pages have that width on a card, and 4 in RAM."""
    held = layers or range(spec.layers)
    context = min(options.context, spec.context)
    page_values = 2 * spec.kv_heads * PAGE_SIZE * spec.head_dim  # in one layer

    backlog = BACKLOG_BYTES if options.kv_disk else 0

    def page_bytes(card_layers: int) -> tuple[int, int]:
        return card_layers * page_values * width, (len(held) - card_layers) * page_values * 4

    def pages_with(card_layers: int) -> int:
        card_page, ram_page = page_bytes(card_layers)
        limits = [options.max_batch * pages_for(context)]
        if options.kv_cache_bytes is not None:
            limits.append(options.kv_cache_bytes // (card_page + ram_page))
        if card_page:
            limits.append(((room.card or 0) - spec.weight_bytes(held[:card_layers])) // card_page)
        if ram_page:
            spare = (room.ram - spec.weight_bytes(held[card_layers:])) // ram_page
            capped = options.kv_cache_bytes or (options.max_memory_bytes and room.card is None)
            limits.append(spare if capped else min(spare, max(spare // RAM_SHARE, pages_for(context))))
            if options.kv_cache_bytes is None:  # the tiers come after one context, and before more pages
                tiers = -(-((options.kv_ram_bytes or 0) + backlog) // ram_page)
                limits.append(max(spare - tiers, pages_for(context)))
        return min(limits)

    def with_tiers(card_layers: int, pages: int) -> MemoryPlan:
        card_page, ram_page = page_bytes(card_layers)
        left = room.ram - spec.weight_bytes(held[card_layers:]) - pages * ram_page
        wanted = options.kv_ram_bytes
        if wanted is None:
            wanted = min(left // TIER_SHARE, pages * card_page)
        ram_tier = max(min(wanted, left - backlog), 0)
        return MemoryPlan(card_layers, pages, min(context, pages * PAGE_SIZE), ram_tier, min(backlog, left))

    if options.kv_cache_bytes is not None and options.kv_cache_bytes < len(held) * page_values * 4:
        raise ModelError("kv_cache_gb is too small for one page of this model. Raise it, or leave it unset.")
    if room.card is None:
        splits = [0]
    else:
        splits = list(range(len(held), -1, -1)) if options.cpu_offload else [len(held)]
    # The owner may ask for a small pool, which is no reason to spill or to refuse.
    asked = (options.kv_cache_bytes or GIB**2) // (len(held) * page_values * 4)
    for wanted in (USEFUL_CONTEXT, LEAST_CONTEXT):
        for card_layers in splits:
            pages = pages_with(card_layers)
            if pages >= min(pages_for(min(context, wanted)), asked):
                return with_tiers(card_layers, pages)
    least_pages = pages_for(min(context, LEAST_CONTEXT)) * len(held) * page_values
    needed = spec.weight_bytes(held) + least_pages * (4 if room.card is None else width)
    raise too_large(needed, room, options)


def shared_context(
    spec: ModelSpec,
    width: int,
    held: range,
    draft: ModelSpec,
    draft_width: int,
    room: Room,
    options: LoadOptions,
) -> int:
    """The context to give a draft model, so that it leaves the model room for one as long."""
    on_card = room.card is not None
    own, drafts = (
        2 * each.kv_heads * PAGE_SIZE * each.head_dim * layers * (value if on_card else 4)
        for each, layers, value in ((spec, len(held), width), (draft, draft.layers, draft_width))
    )  # bytes in a page
    spare = room.ram if room.card is None else room.card
    pages = (spare - spec.weight_bytes(held) - draft.weight_bytes(range(draft.layers))) // (own + drafts)
    if options.kv_cache_bytes is not None:
        pages = min(pages, options.kv_cache_bytes // own)
    least = USEFUL_CONTEXT if on_card and options.cpu_offload else LEAST_CONTEXT
    return min(options.context, spec.context, max(pages * PAGE_SIZE, least))


def too_large(needed: int, room: Room, options: LoadOptions) -> ModelError:
    free = (
        f"{room.ram / GIB:.2f} GiB of RAM" if room.card is None else f"{room.card / GIB:.2f} GiB of the card"
    )
    fixes = ["Choose a smaller model"]
    if options.max_memory_bytes is not None:
        fixes.append("raise gpu.max_memory_gb")
    if room.card is not None and options.cpu_offload:
        free += f" and {room.ram / GIB:.2f} GiB of RAM"
    elif room.card is not None:
        fixes.append("set gpu.enable_cpu_offload")
    return ModelError(
        f"The model is too large: it needs {needed / GIB:.2f} GiB, and may use {free}. {', or '.join(fixes)}."
    )
