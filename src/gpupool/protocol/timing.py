"""The intervals and deadlines on the path of a request."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """All in seconds."""

    beat: float = 1.0  # between repeats of whatever is unacknowledged, and between signs of life
    silence: float = 10.0  # after which a link, a worker or an attempt counts as lost
    load_wait: float = 120.0  # a request waits this long for its model, and as long to be accepted
    unread: float = 60.0  # a worker keeps a task this long while its client takes nothing
    stuck: float = 120.0  # an engine with work to do is restarted after this long with no output,
    stuck_per_token: float = 0.25  # plus this much for each token of its longest sequence

    def beats(self, seconds: float) -> int:
        """Deadlines are counted in beats, so that a process that was itself suspended blames no peer."""
        return math.ceil(seconds / self.beat)
