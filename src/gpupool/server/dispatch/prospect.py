"""What a task can expect when no worker has room for it, and why: pure functions of the pool's snapshot."""

from collections.abc import Collection
from typing import NamedTuple

from gpupool.protocol.events import Failed, TaskError
from gpupool.protocol.pool_models import ModelView
from gpupool.server.dispatch import choice
from gpupool.server.dispatch.demand import Needs
from gpupool.server.dispatch.machine import Offer
from gpupool.server.dispatch.regions import round_trip

_LONGEST_QUOTE = 200  # characters of a client's or a worker's text that an error repeats
_LOADS_EACH = 3  # times that one worker is asked to load a model, before the next is tried


class Prospect(NamedTuple):
    failure: Failed  # for the client, if the task waits no longer
    hopeful: bool = False  # a seat will come without anybody's help
    load: Offer | None = None  # an idle model to ask for


def expect(needs: Needs, offers: Collection[Offer], listed: ModelView | None, patience: float) -> Prospect:
    """`offers` are the model's, and `listed` is what the reconciler says of it. There is one or the other."""
    offers = [offer for offer in offers if offer.ready or not (offer.is_head and listed)]
    if needs.worker is not None:
        if not (offers := [offer for offer in offers if offer.worker.worker == needs.worker]):
            return Prospect(Failed("unavailable", "The worker that this task is bound to is gone."))
        return prospect(needs, offers, patience)
    loose = needs._replace(fingerprint=None, window=0)
    alive = any(choice.eligible(loose, offer) and offer.model.state != "failed" for offer in offers)
    if listed and not alive:
        placed = _placed(needs, listed)
        if placed.hopeful or not offers or (listed.state == "unavailable" and listed.added_at):
            return placed
    return prospect(needs, offers, patience)


def _placed(needs: Needs, listed: ModelView) -> Prospect:
    """The prospect of a model that no machine offers now, going by where the reconciler is putting it."""
    name = listed.names[0]
    if listed.state == "unavailable":
        reason = f"{name} cannot run now. {listed.problem}"
    elif listed.needs_guests and not needs.guests:
        reason = f"{name} needs a guest's machine, and this key does not allow guests. Use a key that does."
    elif not needs.cross_region and needs.region not in [each.casefold() for each in listed.regions]:
        reason = f"No machine in the region {needs.region!r:.{_LONGEST_QUOTE}} serves {name}."
    elif listed.context and listed.context < needs.window:
        reason = f"No other machine has the same build of {name} with enough context."
    else:
        doing = "downloading" if listed.state == "downloading" else "loading"
        return Prospect(Failed("unavailable", f"{name} is still {doing}. Try again."), hopeful=True)
    return Prospect(Failed("unavailable", reason))


def prospect(needs: Needs, offers: Collection[Offer], patience: float) -> Prospect:
    """`offers` are the model's, at least one. A worker that rests past `patience` seconds counts as away."""
    name = next(iter(offers)).model.names[0]
    try:
        usable = _usable(needs, offers, name, patience)
    except TaskError as error:
        return Prospect(error.failure)

    def preference(offer: Offer) -> tuple[int, bool, float, int]:
        distance, lacks_files = round_trip(needs.region, offer.machine.region), bool(offer.model.download)
        return offer.loads_asked // _LOADS_EACH, lacks_files, distance, offer.machine.tasks.total()

    idle = min((offer for offer in usable if offer.model.state == "idle"), key=preference, default=None)
    loading = [offer.model for offer in usable if offer.model.state == "loading"]
    if idle and any(idle.model.download or not model.download for model in loading):
        idle = None  # it would be ready no sooner
    downloads = [offer.model.download for offer in usable if offer.model.download]
    if any(offer.ready for offer in usable):
        failure = busy(name)
    elif len(downloads) == len(usable):
        done = max(download.percent for download in downloads)
        failure = Failed("unavailable", f"{name} is still downloading ({done}% done). Try again.")
    else:
        failure = Failed("unavailable", f"{name} is still loading. Try again.")
    return Prospect(failure, hopeful=True, load=idle)


def busy(name: str) -> Failed:
    return Failed("overloaded", f"Every machine that serves {name} is busy. Try again.")


def _usable(needs: Needs, offers: Collection[Offer], name: str, patience: float) -> list[Offer]:
    """Raises the `TaskError` of the first rule that leaves none."""
    machines = f"The machines that serve {name}"
    if not (left := [offer for offer in offers if choice.trusted(needs, offer)]):
        raise _away(f"{machines} are all guests, and this key does not allow guests. Use a key that does.")
    others = " Only guests' machines are left, and this key does not allow guests."
    if not any(offer.guest and offer.machine.lending and offer not in left for offer in offers):
        others = ""
    if not (left := [offer for offer in left if choice.in_region(needs, offer)]):
        raise _away(f"No machine in the region {needs.region!r:.{_LONGEST_QUOTE}} serves {name}.")
    if not (left := [offer for offer in left if offer.worker.online]):
        raise _away(f"{machines} are offline.{others} Try again later.")
    lending = left[0].worker.status.lending
    if not (left := [offer for offer in left if offer.machine.lending]):
        reason = f"{lending.state}: {lending.reason}" if lending.reason else lending.state
        raise _away(f"{machines} are not lending now ({reason:.{_LONGEST_QUOTE}}).{others} Try again later.")
    problem = left[0].model.problem
    if not (left := [offer for offer in left if offer.model.state != "failed"]):
        raise _away(f"{name} failed to load: {problem}")
    if not (left := [offer for offer in left if choice.compatible(needs, offer)]):
        raise _away(f"No other machine has the same build of {name} with enough context.")
    soonest = min((offer.machine for offer in left), key=lambda machine: machine.rest)
    if soonest.rest > patience:
        reason = soonest.rest_reason[:_LONGEST_QUOTE]
        raise TaskError("unavailable", f"{machines} take no work now: {reason}", retry_after=soonest.rest)
    return left


def _away(message: str) -> TaskError:
    return TaskError("unavailable", message)
