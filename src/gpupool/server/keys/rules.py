"""Whether a key may make a request: decisions from plain values and a clock's reading."""

from collections import deque
from collections.abc import Collection, Iterable

from gpupool.protocol.events import TaskError

WINDOW = 60.0  # seconds


class Rate:
    """The requests of the last minute. Those that were refused do not count."""

    def __init__(self) -> None:
        self._moments: deque[float] = deque()

    def charge(self, limit: int, now: float) -> float | None:
        """Counts one request, or else gives the seconds until one would be let in."""
        while self._moments and self._moments[0] <= now - WINDOW:
            self._moments.popleft()
        if len(self._moments) >= limit:
            return self._moments[0] + WINDOW - now
        self._moments.append(now)
        return None


def over_rate(limit: int | None, wait: float) -> TaskError:
    message = f"This key is at its limit of {limit} a minute. Send the request after `Retry-After`."
    return TaskError("rate_limited", message, retry_after=wait)


def over_slots(limit: int) -> TaskError:
    return TaskError(
        "rate_limited", f"This key is at its limit of {limit} at once. Wait for a request to end."
    )


def over_budget(budget: int) -> TaskError:
    message = f"This key has spent its budget of {budget} tokens. Ask the admin for a new key."
    return TaskError("budget_exceeded", message)


def permits(allowed: frozenset[str], model: str, served: Iterable[Collection[str]]) -> bool:
    """`allowed` is casefolded. `served` gives the names of each model on each worker.

    Workers choose their own aliases, so one name may mean several models. A name that is not itself allowed
    passes if some model behind it is, and dispatch then chooses among the allowed ones alone.
    """
    wanted = model.casefold()
    if wanted in allowed:
        return True
    folded = ({name.casefold() for name in names} for names in served)
    return any(wanted in names and names & allowed for names in folded)
