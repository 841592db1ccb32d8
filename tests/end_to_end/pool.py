"""A real `gpupool server` and real `gpupool worker`s, processes that a test can kill, freeze and restart.

with pool(tmp_path) as it:
    one = it.add_worker("one")
    it.server.sdk.completions.create(model=MODEL, prompt='{"tokens": 3}')
    one.kill()
"""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.end_to_end.launch import Program, Server, after, environment

MODEL = "Org/Model"  # what a scripted engine serves
_SCRIPTED = (sys.executable, str(Path(__file__).parents[1] / "worker" / "scripted_engine.py"))


def patched(module, timing, scripted=False):
    """The program, with other values in `Timing`, and perhaps the scripted engine, or another command."""
    setup = (
        f"import functools, gpupool.cli.{module} as m\nm.Timing = functools.partial(m.Timing, **{timing!r})"
    )
    programs = {bool: _SCRIPTED, tuple: scripted}
    program = programs.get(type(scripted), (sys.executable, str(scripted)))  # else it is a file
    engine = f"\nimport gpupool.cli.lender as m\nm.ENGINE_PROGRAM = {program!r}"
    return after(setup + (engine if scripted else ""))


def gpupool(folder, *words, env=None):
    """Run a command to its end, on the data folder of the program that works in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "gpupool", *map(str, words), "--data-dir", folder / "data"]
    return subprocess.run(
        command, cwd=folder, env=environment(env), capture_output=True, text=True, timeout=120
    )


class Worker(Program):
    def __init__(self, pool, name, words, env, program):
        self.pool, self.name = pool, name
        super().__init__(pool.folder / f"worker-{len(pool.workers)}", words, env, program)

    def wait_ready(self):
        """Until its first models are loaded, and the server lists it as linked."""
        self.wait_for(lambda: "\nServer: " in self.stdout)
        self.id = re.search(r"\((\S+)\)\nServer: ", self.stdout)[1]
        loaded = self.stdout.count("tokens of context)")
        self.wait_for(lambda: self.view["status"] != "offline" and len(self.view["loaded_models"]) >= loaded)
        return self

    @property
    def view(self):
        """Its entry in the server's list, if it has one."""
        listed = self.pool.server.admin.get("/api/v1/workers").raise_for_status().json()
        return next((each for each in listed if each["id"] == self.id), None)

    def journal(self, what):
        """What its scripted engine noted: "submitted" and "cancelled" give tasks' ids, "loading" pids."""
        path = self.folder / "journal"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split()[1] for line in lines if line.startswith(f"{what} ")]

    def command(self, *words, env=None):
        """Run a command on this worker's machine, such as `pause`."""
        return gpupool(self.folder, *words, env=env)


class Pool:
    def __init__(self, folder, server, timing):
        self.folder, self.server, self.timing = folder, server, timing
        self.workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()

    def command(self, *words, env=None):
        """Run a command on the server's machine, such as `status`."""
        return gpupool(self.server.folder, *words, env=env)

    def invite(self, **body):
        return self.server.admin.post("/api/v1/invites", json=body).raise_for_status().json()

    def add_worker(
        self, name="one", *, model=None, guest=False, url=None, flags=None, env=None, wait=True, engine=False
    ):
        """With `model`, it runs the real engine. `env` holds its settings. `flags` replace the join."""
        if flags is None:
            flags = ["--server", url or self.server.root, "--join", self.invite(guest=guest)["token"]]
        settings = {"GPU_WORKER_NAME": name, "GPU_POLL_INTERVAL": "0.1", "GPU_LLM_MODEL": str(model or MODEL)}
        settings |= {"SCRIPTED_NAME": name, "SCRIPTED_FOLDER": "."}
        program = patched("lender", self.timing, engine or model is None)
        self.workers.append(worker := Worker(self, name, ["worker", *flags], settings | (env or {}), program))
        return worker.wait_ready() if wait else worker

    def lend(self, name, gb, *, url=None, env=None, engine=False, flags=()):
        """A real worker that names no model, with that much memory and an empty cache. It is not awaited."""
        flags = ["--server", url or self.server.root, "--join", self.invite()["token"], *flags]
        settings = {"GPU_WORKER_NAME": name, "GPU_POLL_INTERVAL": "0.1", "GPU_MAX_MEMORY_GB": str(gb)}
        settings |= {"GPU_MODELS_DIR": "models"} | (env or {})
        program = patched("lender", self.timing, engine)
        self.workers.append(worker := Worker(self, name, ["worker", *flags], settings, program))
        return worker

    def named(self, name):
        return next(worker for worker in reversed(self.workers) if worker.name == name)

    @property
    def placement(self):
        """Of the only model that was added or pinned, if there is one."""
        return next(iter(self.server.admin.get("/api/v1/models").raise_for_status().json()), None)

    def settle(self, parts):
        """Until that many parts are loaded, and a ring is closed. Gives its workers' names."""
        seen = {}

        def settled():
            time.sleep(0.2)  # asking costs the server as much as a request
            seen.update(self.placement or {"state": None, "parts": []})
            return seen["state"] == "ready" and [each["state"] for each in seen["parts"]] == ["ready"] * parts

        self.server.wait_for(settled)
        return [member["worker"] for member in seen["rings"][0]["members"]]


@contextmanager
def pool(folder, *flags, env=None, **timing):
    """A server with those flags, and no worker yet. `timing` holds fields of `Timing`, for every process."""
    server = Server(folder / "server", ["server", "--port", "0", *flags], env, patched("hosting", timing))
    try:
        with Pool(folder, server.wait_ready(), timing) as whole:
            yield whole
    finally:
        server.kill()
