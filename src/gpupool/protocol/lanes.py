"""How urgent a task is."""

from typing import Literal

Lane = Literal["live", "job", "batch"]  # in order of urgency. An engine sets batch lines aside for the others
