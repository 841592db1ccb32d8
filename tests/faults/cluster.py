"""The pool of a fault run: real replicas, workers, PostgreSQL and NATS, with a wire on every link."""

import asyncio
import json
import os
import shutil
import signal
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import torch
from transformers.utils.logging import disable_progress_bar

from tests.end_to_end.forking import forking
from tests.end_to_end.launch import Server
from tests.end_to_end.pool import Pool, patched
from tests.engines.tiny import PIECES, sentencepiece
from tests.faults import sabotage
from tests.faults.schedule import TIMING
from tests.faults.wire import wire_to
from tests.host.liveness import is_alive
from tests.runtime.tiny import save_tiny
from tests.services import Nats, Postgres, free_port

_SHAPE = {"vocab_size": len(PIECES), "num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 1024}
_WHOLE_GB, _STAGE_GB = 0.03, 0.006  # a stage has room for two layers and the head, and not for three
_ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds for a program to start


async def eventually(condition, seconds):
    """Whether the condition came to hold."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not await condition():  # noqa: ASYNC110 (it is other processes' state)
                await asyncio.sleep(0.2)
            return True
    return False


class Cluster:
    def __init__(self, folder, cast, stack):
        self.folder, self.cast, self.stack = folder.resolve(), cast, stack
        self.programs, self.ports = {}, {name: free_port() for name in cast.replicas}
        self.wires = {}  # by the part and the target of a fault
        self._read = Counter()  # by program, the characters of its log that `breakdowns` has seen

    async def open(self, sabotages):
        enter = self.stack.enter_context
        self.sabotage(sabotages)
        engine = enter(forking("tests.faults.engine:watched"))
        self.services = {"postgres": enter(Postgres()), "nats": enter(Nats())}
        self.stack.callback(self._kill_everything)
        database = self.services["postgres"].new_database()
        for name in self.cast.replicas:
            await self._add_replica(name, httpx2.URL(database))
        first, *_ = [await asyncio.to_thread(self.programs[name].wait_ready) for name in self.cast.replicas]
        headers = {"Authorization": f"Bearer {first.key}"}
        self._http = await self.stack.enter_async_context(
            httpx2.AsyncClient(headers=headers, trust_env=False)
        )
        self.key = (await self._ask("POST", "keys", json={"name": "clients"}))["key"]

        whole, split = self._make_models()
        await self._ask("POST", "models", json={"model": str(split), "alias": "split", "keep_loaded": True})
        pool = Pool(self.folder, first, TIMING)
        for name in self.cast.workers:
            await self._add_worker(pool, name, _WHOLE_GB, engine, model_id=str(whole), alias="whole")
        for name in self.cast.stages:
            await self._add_worker(pool, name, _STAGE_GB, engine)
        assert await eventually(self.is_whole, PATIENCE), f"The pool did not start. See {self.folder}"
        for name in self.cast.workers + self.cast.stages:
            words = self.programs[name].words
            del words[words.index("--join") : words.index("--join") + 2]

    def sabotage(self, names):
        """For the replicas and engines that start from now on."""
        (self.folder / sabotage.FILE).write_text(" ".join(names))

    def url(self, replica):
        return f"http://127.0.0.1:{self.ports[replica]}"

    def cut_off(self, blow):
        """The workers that it would take from the pool, as they are linked now."""
        workers = self.cast.workers + self.cast.stages
        if blow.part in ("replica", "nats link"):
            return [
                each for each in workers if self.ports[blow.target] in self.wires["worker link", each].reached
            ]
        return [each for each in workers if each == blow.target or blow.part == "nats"]

    async def suffer(self, blow):
        """Returns once it has been undone."""
        if wire := self.wires.get((blow.part, blow.target)):
            wire.strike(blow.action)
            await asyncio.sleep(blow.seconds)
            wire.mend()
        elif service := self.services.get(blow.part):
            await asyncio.to_thread(service.kill if blow.action == "kill" else service.freeze)
            await asyncio.sleep(blow.seconds)
            await asyncio.to_thread(service.start if blow.action == "kill" else service.thaw)
        elif blow.action == "freeze":
            frozen = self._engines(blow.target) if blow.part == "engine" else self._processes(blow.target)
            _signal(frozen, signal.SIGSTOP)
            await asyncio.sleep(blow.seconds)
            _signal(frozen, signal.SIGCONT)
        elif blow.part == "engine":
            _signal(self._engines(blow.target), signal.SIGKILL)
            await asyncio.sleep(blow.seconds)
        else:
            self.programs[blow.target].kill()
            await asyncio.sleep(blow.seconds)
            await self._restart(blow.target)

    async def is_whole(self):
        """Whether every replica sees every worker, and both models ready."""
        with suppress(httpx2.HTTPError):
            for replica in self.cast.replicas:
                for worker in await self._ask("GET", "workers", replica):
                    if worker["status"] != "online" or (
                        worker["name"] in self.cast.workers and not worker["engines"]
                    ):
                        return False
                if [model["state"] for model in await self._ask("GET", "models", replica)] != ["ready"]:
                    return False
            return True
        return False

    async def leftovers(self):
        """As in a `Census`."""
        pages, tasks, processes = Counter(), Counter(), Counter()
        for replica in self.cast.replicas:
            for region in await self._ask("GET", "queue", replica):
                tasks[replica] += sum(region["running"].values()) + sum(region["waiting"].values())
        loaded = {each["name"]: len(each["engines"]) for each in await self._ask("GET", "workers")}
        for name, program in self.programs.items():
            # An engine here is two processes: the worker's child, and the fork that stands behind it.
            processes[name] = len(self._processes(name)) - 1 - 2 * loaded.get(name, 0)
            for engine in self._engines(name):
                pages[name] += int((program.folder / f"pages-{engine.pid}").read_text())
        return {"pages": dict(+pages), "tasks": dict(+tasks), "processes": dict(+processes)}

    def breakdowns(self):
        """Those since the last call."""
        found = []
        for name, program in self.programs.items():
            if program.process.poll() is not None:
                found.append(f"{name} exited with status {program.process.returncode}")
            log = self._log(name)
            if "Traceback" in log[self._read[name] :]:
                found.append(f"{name} logged a traceback")
            self._read[name] = len(log)
        return found

    async def stop(self, seconds):
        """Send each program SIGTERM. Gives the processes that are left, as in a `Census`."""

        def left():
            return dict(+Counter({name: len(self._processes(name)) for name in self.programs}))

        async def none_left():
            return not left()

        for program in self.programs.values():
            program.process.terminate()
        await eventually(none_left, seconds)
        return left()

    async def _add_replica(self, name, database):
        for service in self.services:
            wire = wire_to(self.services[service].port)
            self.wires[f"{service} link", name] = await self.stack.enter_async_context(wire)
        words = ["server", "--port", self.ports[name]]
        words += ["--database-url", database.copy_with(port=self.wires["postgres link", name].port)]
        words += ["--nats-url", f"nats://127.0.0.1:{self.wires['nats link', name].port}"]
        flag, code = patched("hosting", TIMING)
        code = f"from tests.faults import sabotage\nsabotage.apply(sabotage.IN_REPLICAS)\n{code}"
        path = os.pathsep.join(filter(None, (str(_ROOT), os.environ.get("PYTHONPATH"))))
        self.programs[name] = Server(self.folder / name, words, {"PYTHONPATH": path}, (flag, code))

    async def _add_worker(self, pool, name, gb, engine, **keys):
        number, ports = len(pool.workers), list(self.ports.values())
        wire = wire_to(*(ports[(number + each) % len(ports)] for each in range(len(ports))))
        wire = self.wires["worker link", name] = await self.stack.enter_async_context(wire)
        config = self.folder / f"{name}.yaml"
        settings = {"engines": {"llm": {"threads": 1, **keys}}, "server": {"timeout": TIMING["silence"]}}
        config.write_text(
            json.dumps(settings | {"peer": {"enabled": bool(number % 2)}})
        )  # or hops are relayed
        options = {"url": f"http://127.0.0.1:{wire.port}", "engine": engine, "flags": ["--config", config]}
        self.programs[name] = await asyncio.to_thread(pool.lend, name, gb, **options)

    def _make_models(self):
        whole, split = self.folder / "whole", self.folder / "split"
        disable_progress_bar()
        # In 16 bits it runs on the fused path, whose logits do not depend on the batch or the split.
        save_tiny(whole, "llama", _SHAPE | {"tie_word_embeddings": True}, torch.bfloat16)
        sentencepiece().save_pretrained(whole)
        return whole, shutil.copytree(whole, split)

    async def _restart(self, name):
        """As a service manager would: a replica gives up if it starts while its services are away."""
        program = self.programs[name]

        async def ready():
            if program.process.poll() is not None:
                (program.folder / "earlier").write_text(self._log(name))
                program.start()
            return " is ready." in program.stdout

        assert await eventually(ready, PATIENCE), f"{name} did not start again. See {program.folder}"

    def _log(self, name):
        earlier = self.programs[name].folder / "earlier"
        return (earlier.read_text() if earlier.exists() else "") + self.programs[name].stderr

    async def _ask(self, method, path, replica=None, **options):
        url = f"{self.url(replica or self.cast.replicas[0])}/api/v1/{path}"
        return (await self._http.request(method, url, timeout=30, **options)).raise_for_status().json()

    def _processes(self, name):
        """All that work in the program's folder, whatever has become of their parents."""
        folder = str(self.programs[name].folder)
        return [
            each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == folder and is_alive(each)
        ]

    def _engines(self, name):
        folder = self.programs[name].folder
        return [each for each in self._processes(name) if (folder / f"pages-{each.pid}").exists()]

    def _kill_everything(self):
        for name, program in self.programs.items():
            program.kill()
            _signal(self._processes(name), signal.SIGKILL)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@asynccontextmanager
async def cluster(folder, cast, sabotages=()):
    async with AsyncExitStack() as stack:
        whole = Cluster(folder, cast, stack)
        await whole.open(sabotages)
        yield whole
