"""The owner's rules for when, and how much, a machine is lent."""

import re
from datetime import time
from difflib import get_close_matches
from typing import Annotated, Self
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from gpupool.config.section import Env, Section

_DAY = 24 * 60  # minutes


def _minutes(written: object) -> int:
    """Since midnight."""
    match = re.fullmatch(r"(\d{1,2})(?::([0-5]\d)(?::00)?)?", str(written).strip())
    if not match or (minutes := 60 * int(match[1]) + int(match[2] or 0)) > _DAY:
        raise ValueError(f"write an hour from 0 to 24, or a time such as 22:30, not {written!r:.60}")
    return minutes


def _time_of_day(written: object) -> int | str:
    hour, minute = divmod(_minutes(written), 60)
    return f"{hour:02}:{minute:02}" if minute else hour


def _names(written: object) -> object:
    """Only a comma divides them, since a program's name may hold a space."""
    if not isinstance(written, str):
        return written
    return [name for name in re.split("[,\uff0c]", written) if name.strip()]


def _known_zone(written: str) -> str:
    zones = {zone.casefold(): zone for zone in sorted(available_timezones())}
    if zone := zones.get(written.casefold()):
        return zone
    cities = {name.rpartition("/")[2]: zone for name, zone in zones.items()}
    close = get_close_matches(written.casefold().rpartition("/")[2], cities, n=1, cutoff=0.8)
    example = cities[close[0]] if close else "Europe/Oslo or Asia/Shanghai"
    raise ValueError(f"no time zone is called {written!r:.60}. Use a name such as {example}")


TimeOfDay = Annotated[int | str, BeforeValidator(_time_of_day)]  # 22, or "22:30"
TimeZone = Annotated[str, AfterValidator(_known_zone)]


class LoadControlConfig(Section):
    acceptance_rate: Annotated[float, Field(ge=0, le=1), Env("GPU_ACCEPTANCE_RATE")] = 1.0
    max_concurrent_jobs: Annotated[PositiveInt | None, Env("GPU_MAX_CONCURRENT_JOBS")] = None
    max_jobs_per_hour: Annotated[NonNegativeInt, Env("GPU_MAX_JOBS_PER_HOUR")] = 0  # 0: no limit
    cooldown_seconds: Annotated[NonNegativeFloat, Env("GPU_COOLDOWN_SECONDS")] = 0
    working_hours_start: Annotated[TimeOfDay | None, Env("GPU_WORKING_HOURS_START")] = None
    working_hours_end: Annotated[TimeOfDay | None, Env("GPU_WORKING_HOURS_END")] = None
    yield_to: Annotated[list[str], BeforeValidator(_names), Env("GPU_YIELD_TO")] = Field(default_factory=list)
    yield_when_busy: Annotated[bool, Env("GPU_YIELD_WHEN_BUSY")] = False

    @property
    def hours(self) -> tuple[time, time] | None:
        """When lending starts and ends, or None for all day. An end before the start is on the next day."""
        start, end = (
            _minutes(each or 0) % _DAY for each in (self.working_hours_start, self.working_hours_end)
        )
        return None if start == end else (time(*divmod(start, 60)), time(*divmod(end, 60)))

    @property
    def counts_tasks(self) -> bool:
        """Whether a rule depends on where each task starts and ends."""
        return bool(self.acceptance_rate < 1 or self.max_jobs_per_hour or self.cooldown_seconds)

    @model_validator(mode="after")
    def _refuse_empty_hours(self) -> Self:
        if self.working_hours_start is not None and self.working_hours_start == self.working_hours_end:
            raise ValueError(
                "working_hours_start equals working_hours_end. To lend all day, leave both unset; "
                "to lend nothing, run `gpupool pause`"
            )
        return self
