"""How urgent a task is."""

from typing import Literal

Lane = Literal["live", "job", "batch"]  # in order of urgency. An engine sets batch lines aside for the others

LIVE_USE = 60.0  # seconds after a live request for which queued work may not put its model out
