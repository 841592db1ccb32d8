"""An engine's process that gives every choice of any request one token, at once."""

from msgspec.structs import replace

from gpupool.protocol.events import Accepted, Delta, Event, Output, TaskError
from gpupool.protocol.tasks import GenerateTask
from tests.worker.scripted_engine import ScriptedEngine, ScriptedHost


class BriefEngine(ScriptedEngine):
    def submit(self, task, sink):
        if not isinstance(task, GenerateTask):
            raise TaskError("invalid_request", "This engine only generates.")
        self.note("submitted", task.id)
        sampling = replace(task.sampling, max_tokens=1, temperature=0.0, seed=0)
        accepted = Accepted(((1,),) * len(task.prompts), sampling, self.fingerprint)
        choices = range(len(task.prompts) * task.n)
        output = Output(tuple(Delta(choice, (0,), "0", finish="length") for choice in choices), last=True)
        sink([Event(task.id, task.attempt, index, body) for index, body in enumerate((accepted, output))])


if __name__ == "__main__":
    ScriptedHost().run(lambda kind, keys: BriefEngine(keys))
