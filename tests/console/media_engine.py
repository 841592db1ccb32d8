"""The scripted engine's process, which also answers every other type of task from what it was sent."""

import base64
import sys
from array import array
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "worker"))
from msgspec.structs import replace
from scripted_engine import ScriptedEngine, ScriptedHost

from gpupool.protocol import media
from gpupool.protocol.events import Accepted, Delta, Event, Output
from gpupool.protocol.task_types import pictures_in
from gpupool.protocol.tasks import GenerateTask

DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def result(task):
    match task:
        case media.EmbedTask():
            counts = (array("f", map(text.count, "ab")).tobytes() for text in task.texts)
            return media.Embeddings(tuple(counts), 1)
        case media.RerankTask():
            return media.Relevance(tuple(float(task.query in each) for each in task.documents), 1)
        case media.ImageTask():
            return media.Images((base64.b64decode(DOT),), 1, 1)
        case media.SpeechTask():
            return media.Transcript("en", 1.0, (media.Segment(0, 1, task.audio.decode()),))


class MediaEngine(ScriptedEngine):
    """A chat's answer counts its messages and pictures, and repeats the last message.

    It begins with a space, as SmolVLM's does. A picture of "for ever" is never finished.
    """

    def submit(self, task, sink):
        if isinstance(task, media.ImageTask) and task.prompt == "for ever":
            self.note("submitted", task.id)
            bodies = [Accepted()]
        elif isinstance(task, GenerateTask):
            (prompt,) = task.prompts
            said = f" {len(prompt.messages)}+{len(pictures_in(prompt))} {prompt.messages[-1].content}"
            sampling = replace(task.sampling, max_tokens=9, temperature=0.0, seed=0)
            answer = Output((Delta(0, (1,), said, finish="stop"),), True)
            bodies = Accepted(((1,),), sampling, self.fingerprint), answer
        else:
            bodies = Accepted(), Output((), True, result(task))
        sink([Event(task.id, task.attempt, index, body) for index, body in enumerate(bodies)])

    def cancel(self, task_id):
        self.note("cancelled", task_id)


if __name__ == "__main__":
    ScriptedHost().run(lambda kind, keys: MediaEngine(keys))
