"""The intervals and deadlines on the path of a request."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """All in seconds."""

    beat: float = 1.0  # between repeats of whatever is unacknowledged, and between signs of life
    silence: float = 8.0  # after which a link, a worker or an attempt counts as lost
    load_wait: float = 120.0  # a task waits this long for its model or its turn, and as long to be accepted
    resume_wait: float = 15.0  # one that lost its worker waits this long while no machine could serve it
    alone_wait: float = 600.0  # in place of `load_wait` after an engine's crash: its suspects run one by one
    unread: float = 60.0  # a worker keeps a task this long while its client takes nothing
    stuck: float = 120.0  # an engine with work to do is restarted after this long with no output,
    stuck_per_token: float = 0.25  # plus this much for each token of its longest sequence

    def beats(self, seconds: float) -> int:
        """Deadlines are counted in beats, so that a process that was itself suspended blames no peer."""
        return math.ceil(seconds / self.beat)
