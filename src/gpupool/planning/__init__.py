"""Where a model's layers go in a pool, and how fast it will be there. Pure functions: no I/O, no clock."""

from gpupool.planning.advice import Option, what_would_fit
from gpupool.planning.forecast import Forecast, forecast
from gpupool.planning.placement import Plan, place
from gpupool.planning.pool import Host, Link, Links, Pace, Stage
from gpupool.planning.repair import find_gaps

__all__ = [
    "Forecast",
    "Host",
    "Link",
    "Links",
    "Option",
    "Pace",
    "Plan",
    "Stage",
    "find_gaps",
    "forecast",
    "place",
    "what_would_fit",
]
