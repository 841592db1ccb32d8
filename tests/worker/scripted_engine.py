"""An engine's process that follows a script, to force exact tokens and faults.

A task's prompt is JSON: `tokens` to count to, `pad` characters beside each, `prompt` tokens to claim, and
a `fault` that strikes once `at` tokens are out. The engine notes what happens to it in its journal.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from gpupool.engines.base import BaseEngine
from gpupool.errors import ModelError
from gpupool.protocol.events import Accepted, Delta, Event, Output
from gpupool.protocol.models import EngineInfo
from gpupool.worker.child import EngineHost


class Run:
    def __init__(self, task):
        self.task = task
        self.script = json.loads(task.prompts[0].text)
        self.index = 0

    def step(self):
        script, done = self.script, self.index - 1
        fault = script.get("fault") if done == script.get("at", 0) else None
        if fault == "stall":
            return None
        if fault == "crash":
            os._exit(3)
        if fault == "raise":
            raise RuntimeError("scripted")
        if fault == "freeze":
            threading.Event().wait()
        if self.index == 0:
            body = Accepted((tuple(range(script.get("prompt", 3))),), self.task.sampling, "scripted")
        else:
            last = done + 1 == script["tokens"]
            text = f"{done} " + "." * script.get("pad", 0)
            body = Output((Delta(0, (done,), text, finish="length" if last else None),), last)
        self.index += 1
        return Event(self.task.id, self.task.attempt, self.index - 1, body)


class ScriptedEngine(BaseEngine):
    def load_model(self):
        self.folder = Path(self.config["folder"])
        print("a stray print must not reach the pipe", flush=True)
        if self.config.get("helper"):
            self.note("helper", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
        self.note("loading", os.getpid())
        while (self.folder / "hold").exists():
            time.sleep(0.01)
        if (self.folder / "missing").exists():
            raise ModelError("No such model. Check its name.")
        if self.config.get("load") == "crash":
            os._exit(3)
        if self.config.get("load") == "raise":
            raise ValueError("two\nlines")
        self.runs = {}
        self.changed = threading.Condition()
        self.loaded = True
        threading.Thread(target=self.step_forever, daemon=True).start()

    def unload_model(self):
        raise NotImplementedError

    def inference(self, params):
        raise NotImplementedError

    def describe(self):
        keys = self.config
        return EngineInfo(keys["model_id"], keys.get("alias"), "cpu", "plain", 99, keys["max_batch"], 0, "x")

    def submit(self, task, sink):
        run = Run(task)
        self.note("submitted", task.id)
        with self.changed:
            self.sink = sink
            self.runs[task.id] = run
            self.changed.notify()

    def cancel(self, task_id):
        with self.changed:
            if self.runs.pop(task_id, None):
                self.note("cancelled", task_id)

    def step_forever(self):
        while True:
            with self.changed:
                events = [event for run in self.runs.values() if (event := run.step())]
                for event in events:
                    if event.final:
                        del self.runs[event.task]
                if not events:
                    self.changed.wait()
                    continue
            self.sink(events)
            time.sleep(0.001)

    def note(self, what, value):
        with (self.folder / "journal").open("a") as journal:
            journal.write(f"{what} {value}\n")


if __name__ == "__main__":
    EngineHost().run(ScriptedEngine)
