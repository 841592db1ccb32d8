"""The result that a one-shot task waits for: whether a worker's is sound, and what it costs. No I/O."""

import math

from gpupool.protocol.events import Accepted, Output
from gpupool.protocol.media import (
    Embeddings,
    EmbedTask,
    HiddenStates,
    HiddenTask,
    Images,
    ImageTask,
    MediaResult,
    MediaTask,
    Relevance,
    RerankTask,
    SpeechTask,
    Transcript,
)
from gpupool.server.dispatch.delivered import MOST_TOKENS

_PATCH_PIXELS = 32 * 32  # of a picture, which count as one token
_LONGEST_SIDE = 2**16  # pixels


class Awaited:
    """Stands where `Delivered` does. Nothing is delivered until the end, so each attempt starts anew."""

    begun = False

    def __init__(self, task: MediaTask, accepted: Accepted) -> None:
        self.accepted = accepted
        self.prompt_tokens = 0  # once the result has come
        self._task = task

    def is_valid(self, output: Output) -> bool:
        return not output.deltas and (not output.last or _answers(self._task, output.result))

    def take(self, output: Output) -> int:
        """The completion tokens that the last output counts for."""
        match result := output.result:
            case Embeddings() | Relevance():
                self.prompt_tokens = result.tokens
            case HiddenStates() if isinstance(self._task, HiddenTask):
                self.prompt_tokens = self._task.rows
            case Images():
                return len(result.pngs) * math.ceil(result.width * result.height / _PATCH_PIXELS)
            case Transcript():
                return sum(len(segment.tokens) for segment in result.segments)
        return 0


def _answers(task: MediaTask, result: MediaResult | None) -> bool:
    if isinstance(result, Embeddings | Relevance) and not 0 <= result.tokens < MOST_TOKENS:
        return False
    if isinstance(task, EmbedTask) and isinstance(result, Embeddings):
        sizes = set(map(len, result.vectors))
        return len(result.vectors) == len(task.texts) and len(sizes) == 1 and sizes.pop() % 4 == 0
    if isinstance(task, RerankTask) and isinstance(result, Relevance):
        return len(result.scores) == len(task.documents) and all(0 <= each <= 1 for each in result.scores)
    if isinstance(task, ImageTask) and isinstance(result, Images):
        sides = result.width, result.height
        return len(result.pngs) == task.n and all(0 < side <= _LONGEST_SIDE for side in sides)
    if isinstance(task, SpeechTask) and isinstance(result, Transcript):
        times = [result.duration, *(time for each in result.segments for time in (each.start, each.end))]
        return all(0 <= time < math.inf for time in times)
    return isinstance(task, HiddenTask) and isinstance(result, HiddenStates)
