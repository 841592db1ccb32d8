"""What a request's `model` stands for, among the workers' own models and the pool's. No I/O."""

from collections.abc import Collection, Iterator

from gpupool.api.service import ModelCard
from gpupool.protocol.events import Failed, TaskError
from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.media import ModelType
from gpupool.protocol.pool_models import ModelView
from gpupool.protocol.task_types import serves
from gpupool.server.dispatch import choice
from gpupool.server.dispatch.demand import Needs
from gpupool.server.dispatch.machine import Offer
from gpupool.server.dispatch.pool import Pool

_LONGEST_QUOTE = 200  # characters of a client's text that an error repeats


def look_up(pool: Pool, needs: Needs) -> tuple[list[Offer], ModelView | None]:
    """The model's offers and its entry in the catalogue, as far as the key may use them."""
    offers = [offer for offer in pool.serving(needs.model) if choice.permitted(needs, offer)]
    return offers, _listed(pool, needs)


def type_of(pool: Pool, needs: Needs) -> ModelType:
    """Of the model that is named. `needs.type` if there is none."""
    offers = [each for each in pool.sorts.samples() if needs.model in each.names]
    permitted = [each for each in offers if choice.permitted(needs, each)]
    return next(iter(_types(needs, permitted, _listed(pool, needs))), needs.type)


def wrong_type(needs: Needs, offers: Collection[Offer], listed: ModelView | None) -> Failed | None:
    types = _types(needs, offers, listed)
    if any(serves(each, needs.type) for each in types):
        return None
    name = (listed or next(iter(offers)).model).names[0]
    task = "a request with images" if needs.type == "vision" else "this request"
    message = f"{name} is a model of type {types[0]}, and {task} needs one of type {needs.type}."
    return Failed("invalid_request", f"{message} GET /v1/models lists the others.", "model")


def unknown_model(pool: Pool, needs: Needs) -> Failed:
    models: list[ModelStatus | ModelView] = [offer.model for offer in pool.sorts.samples()]
    models += pool.catalogue.models
    names = {name for model in models if _permitted(needs, model) for name in model.names}
    known = ", ".join(sorted(names)) or "none"
    message = f"There is no model {needs.model[:_LONGEST_QUOTE]!r}. This pool's models: {known}."
    return Failed("model_not_found", message, "model")


def only_model(pool: Pool, needs: Needs) -> str:
    """For a request that names none. Raises `TaskError` unless exactly one serves its type."""
    offers = [each for each in pool.sorts.samples() if each.model.state != "failed"]
    offers = [each for each in offers if choice.trusted(needs, each)]
    listed = [
        each for each in pool.catalogue.models if each.added_at or needs.guests or not each.needs_guests
    ]
    here: list[ModelStatus | ModelView] = [*(each.model for each in offers if each.worker.online), *listed]
    for models in (here, [each.model for each in offers]):
        usable = [each for each in models if _permitted(needs, each) and serves(each.type, needs.type)]
        exact = [each for each in usable if each.type == needs.type]
        ids = sorted({each.model.casefold(): each.model for each in exact or usable}.values())
        if ids[1:]:
            message = f"`model` is required, since the pool serves several. Name one of: {', '.join(ids)}."
            raise TaskError("invalid_request", message, "model")
        if ids:
            return ids[0]
    message = f"The pool has no model of type {needs.type} for this key. `gpupool model add` adds one."
    raise TaskError("model_not_found", message, "model")


def cards(pool: Pool, needs: Needs) -> list[ModelCard]:
    """Those that could serve the key now or after a load, each with the most context on offer."""
    found = sorted(_cards(pool, needs), key=lambda card: card.max_model_len)
    return list({card.id.casefold(): card for card in found}.values())


def _cards(pool: Pool, needs: Needs) -> Iterator[ModelCard]:
    for offer in pool.sorts.samples():
        context = offer.context or offer.model.context
        if context is not None and offer.model.state != "failed" and (offer.ready or not offer.is_head):
            for name in offer.model.names:
                if choice.eligible(needs._replace(model=name.casefold(), type=offer.model.type), offer):
                    yield ModelCard(name, int(offer.worker.since), context)
    for model in pool.catalogue.models:
        usable = model.state != "unavailable" and (needs.guests or not model.needs_guests)
        if usable and model.added_at and _permitted(needs, model):
            yield from (ModelCard(name, int(model.added_at), model.context) for name in model.names)


def _listed(pool: Pool, needs: Needs) -> ModelView | None:
    listed = pool.listed.get(needs.model)
    return listed if listed and _permitted(needs, listed) else None


def _types(needs: Needs, offers: Collection[Offer], listed: ModelView | None) -> list[ModelType]:
    """The admin's word comes first, and a guest's counts only where there is no other."""
    added = [listed.type] if listed and listed.added_at else []
    trusted = [offer.model.type for offer in offers if choice.trusted(needs, offer)]
    return added + trusted or [offer.model.type for offer in offers] + ([listed.type] if listed else [])


def _permitted(needs: Needs, model: ModelStatus | ModelView) -> bool:
    return needs.allowed is None or any(name.casefold() in needs.allowed for name in model.names)
