"""Time the gap in a stream whose worker is killed, paused or frozen while a replacement is loaded.

A server and two workers run on this machine. Each trial sends a prompt that no cache holds, so the wait for
its first token is what that prefill takes. The gap may exceed it by 1 s, or by 11 s after a freeze. The exit
status is 1 if one is longer.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import httpx2
import psutil

from gpupool.client import Client
from gpupool.config.datadir import DataDir
from gpupool.worker.control import request

ALLOWANCE = {"kill": 1.0, "pause": 1.0, "freeze": 11.0}  # seconds beyond the prefill
FAULT_AT, ANSWER_TOKENS = 10, 80
PATIENCE = 300  # seconds for a process to be ready


class Trial(NamedTuple):
    fault: str
    prompt_tokens: int
    prefill: float
    gap: float
    allowed: float


class Program:
    """A gpupool command with a data folder of its own."""

    def __init__(self, folder: Path, words: list[str], settings: dict[str, str]) -> None:
        folder.mkdir()
        self.data = DataDir(folder)
        self._command = [sys.executable, "-m", "gpupool", *words, "--data-dir", str(folder)]
        self._env = {
            name: value for name, value in os.environ.items() if not name.startswith("GPU")
        } | settings
        self.start()

    def start(self) -> None:
        with (self.data.path / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.data.path, env=self._env, stdout=log, stderr=log
            )

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"error: {self.data.path.name} did not come up:\n{self.data.read('log')}")
            time.sleep(0.1)

    def strike(self, fault: str) -> Callable[[], object]:
        """Gives what undoes it."""
        if fault == "kill":
            self.kill()
            return self.start
        if fault == "pause":
            request(self.data, "pause")
            return lambda: request(self.data, "resume")
        parent = psutil.Process(self.process.pid)
        family = [parent, *parent.children(recursive=True)]
        for process in family:
            process.suspend()
        return lambda: list(map(psutil.Process.resume, family))

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def run_trial(
    http: httpx2.Client, workers: dict[str, Program], model: str, fault: str, size: int
) -> tuple[Trial, Callable[[], object]]:
    """Also gives what brings the struck worker back."""
    prompt = random.choices(range(1000, 20_000), k=size)
    body = {"model": model, "prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "logprobs": 0}  # so that every token has a chunk
    times = [time.perf_counter()]
    with ThreadPoolExecutor(1) as striker, http.stream("POST", "/v1/completions", json=body) as reply:
        if reply.is_error:
            sys.exit(f"error: {reply.read().decode()}")
        victim = reply.headers["X-Gpupool-Route"]
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                times.append(time.perf_counter())
                last = json.loads(line.removeprefix("data: "))
                if len(times) == 1 + FAULT_AT:
                    struck = striker.submit(workers[victim].strike, fault)
    if last.get("gpupool") != {"route": list(workers.keys() - {victim}), "recoveries": 1}:
        sys.exit(f"error: after the {fault}, the other worker did not finish the answer: {last}")
    prefill, *gaps = (later - earlier for earlier, later in pairwise(times))
    return Trial(fault, size, prefill, max(gaps), prefill + ALLOWANCE[fault]), struck.result()


def is_loaded(admin: Client, name: str) -> bool:
    return any(each.name == name and each.status == "online" and each.engines for each in admin.workers())


def measure(model: str, faults: list[str], sizes: list[int], threads: int) -> list[Trial]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = folder / "worker.yaml"
        config.write_text(json.dumps({"engines": {"llm": {"model_id": model, "threads": threads}}}))
        server = Program(folder / "server", ["server", "--port", "0"], {})
        stack.callback(server.kill)
        server.wait_for(server.data.url)
        url, key = str(server.data.url()), server.data.admin_key()
        admin = stack.enter_context(Client(url, api_key=key))
        headers = {"Authorization": f"Bearer {key}"}
        http = stack.enter_context(
            httpx2.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False)
        )
        workers: dict[str, Program] = {}
        for name in ("one", "two"):
            words = [
                "worker",
                "--config",
                str(config),
                "--server",
                url,
                "--join",
                admin.create_invite().token,
            ]
            workers[name] = Program(folder / name, words, {"GPU_WORKER_NAME": name})
            stack.callback(workers[name].kill)

        trials = []
        undo: Callable[[], object] | None = None
        for fault in faults:
            for size in sizes:
                if undo:
                    undo()
                for name, worker in workers.items():
                    worker.wait_for(partial(is_loaded, admin, name))
                trial, undo = run_trial(http, workers, model, fault, size)
                trials.append(trial)
        return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--faults", nargs="+", choices=ALLOWANCE, default=list(ALLOWANCE))
    parser.add_argument("--prompt-tokens", nargs="+", type=int, default=[125, 4000])
    parser.add_argument("--threads", type=int, default=2, help="of each engine. Only one works at a time")
    parser.add_argument("--json", action="store_true", help="print JSON, in seconds")
    args = parser.parse_args()
    trials = measure(args.model, args.faults, args.prompt_tokens, args.threads)
    if args.json:
        print(json.dumps({"model": args.model, "trials": [trial._asdict() for trial in trials]}, indent=2))
    else:
        print(f"{args.model}, fault at token {FAULT_AT}, in seconds")
        print(f"{'fault':<8}{'prompt':>8}{'prefill':>9}{'gap':>8}{'allowed':>9}")
        for fault, size, prefill, gap, allowed in trials:
            print(f"{fault:<8}{size:8}{prefill:9.2f}{gap:8.2f}{allowed:9.2f}{'  too long' * (gap > allowed)}")
    sys.exit(any(trial.gap > trial.allowed for trial in trials))


if __name__ == "__main__":
    main()
