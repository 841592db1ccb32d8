"""An engine's process that follows a script, to force exact tokens and faults.

A task's prompt, or its last message, is JSON: `tokens` to count to, `pad` characters beside each, a `delay`
in seconds before each, `prompt` tokens to claim at least, and a `fault` (stall, crash, raise, breakdown or
freeze) that strikes once `at` tokens are out: in any engine, or `only` in the one of that name. Plain words
count to `max_tokens`. Token i has the id i and the text "i ". The prompt's ids are its bytes, so a task
resumes from them and from `generated`.

The engine notes what happens to it in a journal, in its `folder`. That key, `name`, `max_batch` and
`fingerprint` may also be given as SCRIPTED_FOLDER and so on. A model needs `need_gb`, and each card of the
JSON list in SCRIPTED_CARDS has so many GB. A pool model needs what its assignment says.

With `layers` it holds a part of a model that has SCRIPTED_LAYERS (30), and a head's ring closes once its
probe has come round. Files in the folder steer it: `hold` stalls a load and `download` a download, and
`missing` and `gated` fail them.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from gpupool.engines.base import BaseEngine
from gpupool.errors import AccessError, ModelError
from gpupool.protocol.assignments import Card
from gpupool.protocol.events import Accepted, Delta, Event, Failed, Output
from gpupool.protocol.media import ModelType
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.rings import BlockRange, Part, RingReport
from gpupool.protocol.tasks import ChatPrompt, TokenPrompt
from gpupool.worker.child import EngineHost
from gpupool.worker.pipe import Found, Need
from gpupool.worker.placement import Space


def setting(keys, name, default=None):
    return keys.get(name) or os.environ.get(f"SCRIPTED_{name.upper()}") or default


def prompt_bytes(prompt):
    if isinstance(prompt, TokenPrompt):
        return bytes(prompt.ids).rstrip(b"\0")
    return (prompt.messages[-1].content if isinstance(prompt, ChatPrompt) else prompt.text).encode()


class Run:
    def __init__(self, task, name, fingerprint):
        self.task = task
        text, asked = prompt_bytes(task.prompts[0]), task.sampling
        self.script = {"tokens": asked.max_tokens or 16} | (json.loads(text) if text.startswith(b"{") else {})
        self.fault = self.script.get("fault") if self.script.get("only", name) == name else None
        sampling = replace(
            asked,
            max_tokens=self.script["tokens"],
            temperature=asked.temperature or 0.0,
            seed=asked.seed or 0,
        )
        ids = tuple(text.ljust(self.script.get("prompt", 0), b"\0"))
        self.accepted = Accepted((ids,), sampling, fingerprint)
        self.counts = [len(task.generated.get(choice, ())) for choice in range(task.n)]
        self.index = 0
        self.due = 0

    def step(self):
        script, done = self.script, min(self.counts)
        fault = self.fault if (done if self.index else -1) == script.get("at", 0) else None
        if fault == "stall" or time.monotonic() < self.due:
            return None
        if fault == "crash":
            os._exit(3)
        if fault == "raise":
            raise RuntimeError("scripted")
        if fault == "freeze":
            threading.Event().wait()
        if fault == "breakdown":
            body = Failed("engine_crashed", "The engine broke down.")
        elif self.index == 0:
            body = self.accepted
        else:
            last = done + 1 >= script["tokens"]
            text = f"{done} " + "." * script.get("pad", 0)
            behind = [choice for choice, count in enumerate(self.counts) if count == done]
            finish = "length" if last else None
            body = Output(tuple(Delta(choice, (done,), text, finish=finish) for choice in behind), last)
            self.counts = [max(count, done + 1) for count in self.counts]
        self.index += 1
        self.due = time.monotonic() + script.get("delay", 0)
        return Event(self.task.id, self.task.attempt, self.index - 1, body)


class ScriptedHost(EngineHost):
    def measure_space(self, errand):
        sizes = json.loads(os.environ.get("SCRIPTED_CARDS", "[64]"))
        free = {card: int(sizes[card] * 2**30) for card in errand.cards or range(len(sizes))}
        cap = errand.max_memory_gb and int(errand.max_memory_gb * 2**30)
        cards = tuple(
            Card(number, "cpu", min(room, cap or room), 1e10, 1e11) for number, room in free.items()
        )
        return Space(free, 0, cap, ram=0, greedy=True, cards=cards, types=get_args(ModelType))

    def measure_model(self, errand):
        keys = errand.keys
        engine = ScriptedEngine(keys)
        if keys.get("load") == "unfetchable":
            raise ModelError("No such model. Check its name.")
        if (engine.folder / "gated").exists():
            raise AccessError("The model is gated.")
        if keys.get("load") == "endless download" or (engine.folder / "download").exists():
            self.show_progress(1, 4)
            engine.note("fetching", os.getpid())
            while keys.get("load") or (engine.folder / "download").exists():
                time.sleep(0.01)
        return Need(1 if keys.get("pool_model") else int(keys.get("need_gb", 1) * 2**30), None, 98)

    def find_model(self, errand):
        return Found(errand.candidates[-1], 98)


class ScriptedEngine(BaseEngine):
    def __init__(self, keys):
        super().__init__(keys)
        self.folder = Path(setting(keys, "folder", keys["model_id"]))
        self.fingerprint = setting(keys, "fingerprint", "scripted")

    def load_model(self):
        print("a stray print must not reach the pipe", flush=True)
        if self.config.get("helper"):
            self.note("helper", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
        self.note("keys", json.dumps(self.config | {"omp": os.environ.get("OMP_WAIT_POLICY")}).encode().hex())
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
        self.ring = None
        self.changed = threading.Condition()
        self.loaded = True
        threading.Thread(target=self.step_forever, daemon=True).start()

    def unload_model(self):
        raise NotImplementedError

    def inference(self, params):
        raise NotImplementedError

    def describe(self):
        keys = self.config
        batch = int(setting(keys, "max_batch", 8))
        info = EngineInfo(keys["model_id"], keys.get("alias"), "cpu", "plain", 99, batch, 0, self.fingerprint)
        total = int(os.environ.get("SCRIPTED_LAYERS", 30))
        start, end = map(int, keys.get("layers", f"0:{total}").split(":"))
        part = Part(BlockRange(start, end), total, 99, self.fingerprint)
        return info if (start, end) == (0, total) else replace(info, part=part)

    def join(self, ring, index, send, report):
        self.leave()
        self.note("joined", ring.epoch)
        self.ring = ring, index, send, report, (over := threading.Event())

        def probe():
            while not over.wait(0.02):
                send(b"probe")

        if index == 0:
            threading.Thread(target=probe, daemon=True).start()

    def receive(self, hop):
        if self.ring:
            ring, index, send, report, over = self.ring
            if index:
                send(hop)
            else:
                over.set()
                report(RingReport(ring.epoch, "closed"))

    def leave(self):
        if self.ring:
            self.ring[-1].set()
            self.ring = None
            with self.changed:
                runs, self.runs = self.runs.values(), {}
            failure = Failed("interrupted", "The ring has changed.")
            for run in runs:
                self.sink([Event(run.task.id, run.task.attempt, run.index, failure)])

    def submit(self, task, sink):
        run = Run(task, setting(self.config, "name"), self.fingerprint)
        self.note("submitted", task.id)
        with self.changed:
            self.sink = sink
            if self.runs and any(each.task.alone for each in (run, *self.runs.values())):
                self.note("crowded", task.id)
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
                    self.changed.wait(
                        0.005 if any("delay" in run.script for run in self.runs.values()) else None
                    )
                    continue
            self.sink(events)
            time.sleep(0.001)

    def note(self, what, value):
        if self.folder.is_dir():
            with (self.folder / "journal").open("a") as journal:
                journal.write(f"{what} {value}\n")


if __name__ == "__main__":
    ScriptedHost().run(lambda kind, keys: ScriptedEngine(keys))
