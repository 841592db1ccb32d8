"""How long a sign-in must wait, going by the last minute's failures. No I/O."""

from collections import deque

WINDOW = 60.0  # seconds
PER_ADDRESS = 5
IN_ALL = 50  # a guesser may have many addresses. This also bounds the memory


class Throttle:
    def __init__(self) -> None:
        self._failures: deque[tuple[float, str]] = deque()

    def wait(self, address: str, now: float) -> float:
        """Seconds until it may try: 0 if it may now."""
        while self._failures and self._failures[0][0] <= now - WINDOW:
            self._failures.popleft()
        everyones = [moment for moment, _ in self._failures]
        own = [moment for moment, source in self._failures if source == address]
        for moments, limit in ((own, PER_ADDRESS), (everyones, IN_ALL)):
            if len(moments) >= limit:
                return moments[-limit] + WINDOW - now
        return 0.0

    def fail(self, address: str, now: float) -> None:
        self._failures.append((now, address))
