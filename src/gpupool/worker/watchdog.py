"""Telling an engine that is stuck from one that is in a long prefill. No I/O."""

from collections.abc import Sequence

from gpupool.protocol.media import EmbedTask, HiddenTask, ImageTask, RerankTask, SpeechTask
from gpupool.protocol.tasks import Task
from gpupool.protocol.timing import Timing

_MOST_TEXT = 32_768  # tokens that an encoder takes on between two signs of progress
_USUAL_SIDE = 1024  # pixels


def effort(task: Task) -> int:
    """The tokens whose prefill takes about as long as a media task may go without a sign of progress."""
    match task:
        case EmbedTask():
            return min(sum(map(len, task.texts)) // 3, _MOST_TEXT)
        case RerankTask():
            return min(sum(len(task.query) + len(each) for each in task.documents) // 3, _MOST_TEXT)
        case ImageTask():
            return (task.width or _USUAL_SIDE) * (task.height or _USUAL_SIDE) // 16**2  # one step's patches
        case SpeechTask():
            return 1500 + len(task.audio) // 2**16  # one window's frames, after decoding the whole file
        case HiddenTask():
            return len(task.states or b"") // 2**11
    return 0  # a prompt is counted once it is accepted


class Watchdog:
    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self.reset()

    def reset(self) -> None:
        """The engine has made progress."""
        self._beats = 0
        self._longest = 0  # never falls meanwhile: the time spent on a task counts even if it is cancelled

    def beat(self, lengths: Sequence[int]) -> bool:
        """Whether the engine is stuck, given the length in tokens of each task that it has."""
        if not lengths:
            self.reset()
            return False
        self._beats += 1
        self._longest = max(self._longest, *lengths)
        timing = self._timing
        return self._beats > timing.beats(timing.stuck + self._longest * timing.stuck_per_token)
