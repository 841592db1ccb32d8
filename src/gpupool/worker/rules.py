"""Whether the owner lends the machine now, from the settings, a clock and what was observed. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, time, tzinfo
from typing import NamedTuple

from gpupool.config.load_control import LoadControlConfig
from gpupool.protocol.frames import Lending

PAUSED = "its owner paused it (`gpupool resume` lends it again)"

# Other programs' share of the card's time. The gap and the delays keep a loading screen from flipping it.
BUSY_ABOVE, BUSY_AFTER = 0.4, 3.0  # and for how many seconds
CALM_BELOW, CALM_AFTER = 0.2, 30.0

_NAME_BYTES = 15  # of a process's name, that Linux keeps


@dataclass(frozen=True)
class Observed:
    paused: bool = False
    rival: str | None = None  # the entry of `yield_to` that is running
    card_busy: bool = False


class Hours(NamedTuple):
    """As the clock on the wall shows them, so a night on which it is changed is an hour longer or shorter."""

    start: time
    end: time
    zone: tzinfo | None  # None: the machine's

    def include(self, now: float) -> bool:
        clock = datetime.fromtimestamp(now, self.zone).time()
        if self.start < self.end:
            return self.start <= clock < self.end
        return clock >= self.start or clock < self.end

    def next_change(self, now: float) -> float:
        """When they next begin or end. That is on a minute, but clocks skip and repeat some: look at each."""
        inside, minute = self.include(now), now // 60 * 60 + 60
        while self.include(minute) == inside:
            minute += 60
        return minute

    def __str__(self) -> str:
        return f"{self.start:%H:%M} to {self.end:%H:%M}, {self.zone or 'local time'}"


def why_not_lending(rules: LoadControlConfig, zone: tzinfo | None, now: float, seen: Observed) -> str | None:
    """`now` is the wall clock's, in seconds since the epoch: unlike a timer, it runs on during sleep."""
    if seen.paused:
        return PAUSED
    if rules.acceptance_rate == 0:
        return "load_control.acceptance_rate is 0"
    if rules.hours and not (hours := Hours(*rules.hours, zone)).include(now):
        return f"it is outside its working hours ({hours})"
    if seen.rival:
        return f"it yields to {seen.rival}, which is running"
    if seen.card_busy:
        return "another program is working its card hard"
    return None


def offer(rules: LoadControlConfig, zone: tzinfo | None, now: float) -> Lending:
    """What a machine that lends tells the pool."""
    hours = rules.hours and Hours(*rules.hours, zone)
    if hours is None:
        return Lending(seats=rules.max_concurrent_jobs)
    left = hours.next_change(now) - now if hours.include(now) else 0
    return Lending(ends_in=left, seats=rules.max_concurrent_jobs)


def find_rival(yield_to: Iterable[str], running: Iterable[str]) -> str | None:
    programs = set(map(_program, running))
    return next((name for name in yield_to if programs & _spellings(_program(name))), None)


def _spellings(program: str) -> set[str]:
    """Linux cuts a name short, and nothing restores that of a script, or of a game under Wine."""
    whole = (program, f"{program}.exe")
    return {program, *(each.encode()[:_NAME_BYTES].decode(errors="ignore") for each in whole)}


def _program(name: str) -> str:
    name = name.encode(errors="ignore").decode()  # it may have been cut inside a character
    return name.replace("\\", "/").rpartition("/")[2].casefold().removesuffix(".exe")


class Pressure(NamedTuple):
    """Whether other programs work the card hard."""

    busy: bool = False
    doubted_since: float | None = None  # every reading from then on has said otherwise

    def after(self, share: float | None, now: float) -> "Pressure":
        """With one more reading. None, for one that could not be taken, counts as calm."""
        share = share or 0
        if not (share < CALM_BELOW if self.busy else share > BUSY_ABOVE):
            return Pressure(self.busy)
        since = now if self.doubted_since is None else self.doubted_since
        if now - since >= (CALM_AFTER if self.busy else BUSY_AFTER):
            return Pressure(not self.busy)
        return Pressure(self.busy, since)
