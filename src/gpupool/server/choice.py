"""Which worker gets a task: a pure function of the pool's snapshot."""

from collections.abc import Mapping, Sequence

from gpupool.protocol.events import TaskError
from gpupool.server.pool import Offer

_LONGEST_QUOTE = 200  # characters of a client's text that an error repeats


def choose(model: str, offers: Sequence[Offer], running: Mapping[str, int]) -> Offer | None:
    """The least busy worker that has the model ready, or None if it is worth waiting for a load.

    `running` counts tasks by link. Raises `TaskError` if there is nothing to wait for.
    """
    wanted = model.casefold()
    matches = [offer for offer in offers if any(name.casefold() == wanted for name in offer.model.names)]
    if not matches:
        known = ", ".join(sorted({name for offer in offers for name in offer.model.names})) or "none"
        message = f"There is no model {model[:_LONGEST_QUOTE]!r}. This pool's models: {known}."
        raise TaskError("model_not_found", message, "model")

    def fullness(offer: Offer) -> float:
        seats = offer.model.info.max_batch if offer.model.info else 1
        return (running.get(offer.worker.link, 0) + 1) / max(seats, 1)

    if ready := [offer for offer in matches if offer.ready]:
        return min(ready, key=fullness)
    present = [offer.model for offer in matches if offer.worker.online]
    if any(status.state == "loading" for status in present):
        return None
    if present:
        raise TaskError("unavailable", f"{model} failed to load: {present[0].problem}")
    raise TaskError("unavailable", f"The machines that serve {model} are offline. Try again later.")
