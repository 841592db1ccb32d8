"""Times and spans of time, as people type and read them."""

import re
from datetime import UTC, datetime, timedelta

from gpupool.errors import GpupoolError

_UNITS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}


def moment(text: str | None, flag: str, *, ahead: bool) -> datetime | None:
    """A date, a time, or a span such as `30d` that lies `ahead` of now or behind it."""
    if text is None:
        return None
    try:
        if span := re.fullmatch(r"(\d+(?:\.\d+)?) *([wdhms])", text.strip()):
            seconds = float(span[1]) * _UNITS[span[2]]
            return datetime.now(UTC) + timedelta(seconds=seconds if ahead else -seconds)
        return datetime.fromisoformat(text.strip()).astimezone(UTC)
    except (ValueError, OverflowError, OSError):
        raise GpupoolError(
            f"{flag} is {text!r:.80}: write a span such as 30d or 12h, or a time such as 2031-05-17T18:00"
        ) from None


def about(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"about {seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"about {seconds / 3600:.1f} h"
    return f"about {seconds / 86400:.1f} days"
