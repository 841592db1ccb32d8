"""How far apart two regions are."""

import math
from functools import lru_cache

# The latitude and longitude of a city where each region's networks meet.
_PLACES = {
    "asia-east": (31.2, 121.5),
    "asia-south": (19.1, 72.9),
    "europe-west": (52.4, 4.9),
    "europe-east": (52.2, 21.0),
    "america-north": (41.9, -87.6),
    "america-south": (-23.6, -46.6),
    "oceania": (-33.9, 151.2),
}
_SECONDS_PER_RADIAN = 0.13  # there and back through fibre, by a path twice as long as the straight one
_UNKNOWN = 0.2  # seconds between a site with a label of its own and anywhere else


def round_trip(preferred: str | None, region: str) -> float:
    """An estimate in seconds, from casefolded labels. Every region is near to a caller who prefers none."""
    if preferred is None or preferred == region:
        return 0.0
    if preferred not in _PLACES or region not in _PLACES:
        return _UNKNOWN
    return _SECONDS_PER_RADIAN * _angle(preferred, region)


def nearest_first(preferred: str) -> list[str]:
    """That region, and then the others whose distance from it is known."""
    return sorted(_PLACES, key=lambda each: _angle(preferred, each)) if preferred in _PLACES else [preferred]


@lru_cache
def _angle(one: str, other: str) -> float:
    (north, east), (far_north, far_east) = (map(math.radians, _PLACES[each]) for each in (one, other))
    across = math.cos(north) * math.cos(far_north) * math.cos(east - far_east)
    return math.acos(min(1.0, math.sin(north) * math.sin(far_north) + across))
