"""The scripted engine's process, which also hears recordings: a transcript is the sound's digest."""

import hashlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "worker"))
from scripted_engine import ScriptedEngine, ScriptedHost

from gpupool.protocol.events import Accepted, Event, Output
from gpupool.protocol.media import Segment, SpeechTask, Transcript


class HashingEngine(ScriptedEngine):
    def submit(self, task, sink):
        if not isinstance(task, SpeechTask):
            return super().submit(task, sink)
        heard = Transcript("en", 1.0, (Segment(0, 1, hashlib.sha256(task.audio).hexdigest()),))
        bodies = Accepted(), Output((), True, heard)
        sink([Event(task.id, task.attempt, index, body) for index, body in enumerate(bodies)])


ScriptedHost().run(lambda kind, keys: HashingEngine(keys))
