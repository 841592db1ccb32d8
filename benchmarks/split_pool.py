"""A real pool on this machine for the benchmarks of split models, and a proxy that slows a worker's link."""

import json
import random
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Queue
from typing import Any, NamedTuple

import httpx2
from recovery import PATIENCE, Program

from gpupool.client import Client
from gpupool.client.address import Address, api_url
from gpupool.protocol.pool_models import ModelView, PlanView

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192  # tokens
SHARE = 0.62  # of the memory that the model needs, which each worker lends when it is to be split in two
_CHUNK = 16 * 1024


class Answer(NamedTuple):
    first_token: float  # seconds after the request
    gaps: list[float]  # between later tokens
    text: str
    recoveries: int


class Fault(NamedTuple):
    member: int  # of the answer's ring, whose worker is killed
    at: int  # tokens into the answer


class Pool:
    """Its workers have `keys` for the model. Unless those say otherwise: one thread, and no speculation."""

    def __init__(
        self, stack: ExitStack, model: str, draft: str | None, log_level: str, keys: Mapping[str, object]
    ) -> None:
        self.model, self._draft = model, draft
        self.workers: dict[str, Program] = {}
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._settings = self._folder / "worker.yaml"
        engines = {"llm": {"threads": 1, "draft_tokens": 0, **keys}}
        self._settings.write_text(json.dumps({"engines": engines, "log_level": log_level}))
        self._server = server = Program(self._folder / "server", ["server", "--port", "0"], {})
        stack.callback(server.kill)
        server.wait_for(server.data.url)
        self.url, key = str(server.data.url()), server.data.admin_key()
        self.address = Address(api_url(self.url), key)
        self.admin = stack.enter_context(Client(self.url, api_key=key))
        headers = {"Authorization": f"Bearer {key}"}
        self._http = stack.enter_context(
            httpx2.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)
        )

    def add_worker(self, name: str, *, split: bool, relayed: bool = False, url: str | None = None) -> None:
        """It returns once the worker has measured itself, so that no two do so at once."""
        settings = {"GPU_WORKER_NAME": name, "GPU_PEER_ENABLED": str(not relayed)}
        if split:
            settings["GPU_MAX_MEMORY_GB"] = str(SHARE * self.plan().memory_bytes / 2**30)
        words = ["worker", "--server", url or self.url, "--join", self.admin.create_invite().token]
        words += ["--config", str(self._settings)]
        worker = self.workers[name] = Program(self._folder / name, words, settings)
        self._stack.callback(worker.kill)
        worker.wait_for(lambda: "\nServer: " in worker.data.read("log"))

    def plan(self) -> PlanView:
        return self.admin.plan_model(self.model, draft=self._draft, context=CONTEXT)

    def load(self, members: int) -> ModelView:
        self._server.wait_for(lambda: self.plan().fits)
        self.admin.add_model(self.model, draft=self._draft, context=CONTEXT, keep_loaded=True)
        view = self.ready()
        if (found := len(view.rings[0].members if view.rings else view.parts)) != members:
            sys.exit(f"error: the model was placed on {found} workers, not {members}")
        return view

    def ready(self) -> ModelView:
        """Once each worker that runs has its part loaded, in a ring or to stand in."""

        def is_ready() -> bool:
            view = self.admin.pool_models()[0]
            running = {name for name, worker in self.workers.items() if worker.process.poll() is None}
            loaded = {part.worker for part in view.parts if part.state == "ready"}
            return view.state == "ready" and loaded == running

        self._server.wait_for(is_ready)
        return self.admin.pool_models()[0]

    def answer(self, prompt: list[int], tokens: int, fault: Fault | None = None) -> Answer:
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "logprobs": 0}  # so that every token has a chunk
        times, chunks = [time.perf_counter()], list[Any]()
        with self._http.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    times.append(time.perf_counter())
                    chunks.append(json.loads(line.removeprefix("data: ")))
                    if fault and len(chunks) == fault.at:
                        self.workers[reply.headers["X-Gpupool-Route"].split(",")[fault.member]].process.kill()
        if len(chunks) != tokens or "gpupool" not in chunks[-1]:
            sys.exit(
                f"error: status {reply.status_code}, and {len(chunks)} of {tokens} tokens: {chunks[-1:]}"
            )
        first, *gaps = (times[at + 1] - times[at] for at in range(tokens))
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        return Answer(first, gaps, text, chunks[-1]["gpupool"]["recoveries"])


@contextmanager
def pool(model: str, draft: str | None = None, log_level: str = "info", **keys: object) -> Iterator[Pool]:
    with ExitStack() as stack:
        yield Pool(stack, model, draft, log_level, keys)


def fresh_prompt(tokens: int) -> list[int]:
    """One that no cache holds."""
    return random.choices(range(1000, 20_000), k=tokens)


@contextmanager
def slow_link(url: str, delay: float, rate: float | None) -> Iterator[str]:
    """The URL of a proxy for this one, which delays by so many seconds and passes `rate` bytes a second.

    Both hold each way. Threads sleep more exactly than an event loop does.
    """

    def read(source: socket.socket, line: Queue[tuple[float, bytes]]) -> None:
        free = 0.0
        with suppress(OSError):
            while data := source.recv(_CHUNK):
                free = max(free, time.perf_counter()) + (len(data) / rate if rate else 0)
                line.put((free + delay, data))
        line.put((0, b""))

    def write(line: Queue[tuple[float, bytes]], target: socket.socket) -> None:
        with suppress(OSError):
            for due, data in iter(line.get, (0, b"")):
                time.sleep(max(due - time.perf_counter(), 0))
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept() -> None:
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for source, target in ((near, far), (far, near)):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line: Queue[tuple[float, bytes]] = Queue(16 if rate else 1024)
                    threading.Thread(target=read, args=(source, line), daemon=True).start()
                    threading.Thread(target=write, args=(line, target), daemon=True).start()

    port = httpx2.URL(url).port or 80
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
