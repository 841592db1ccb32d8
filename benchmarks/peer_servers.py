"""How each server of the comparison is configured, started and stopped."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from gpupool.client.address import Address, api_url
from gpupool.client.bench import AT_ONCE
from gpupool.client.endpoint import Endpoint, EndpointError
from gpupool.errors import GpupoolError

THREADS = 2
CONTEXT = 4352  # tokens for each request: the longest workload takes about 4,000
SERVED_NAME = "bench"
_START_SECONDS = 900


@dataclass(frozen=True)
class Layout:
    """Where the peers are installed, and the model in the form that each one reads."""

    root: Path
    model: Path  # a folder in the transformers format

    @property
    def converted(self) -> Path:
        return self.root / "models" / self.model.name

    def gguf(self, kind: str = "f16") -> Path:
        return self.converted / f"{kind}.gguf"

    def program(self, environment: str, name: str) -> str:
        return str(self.root / environment / "bin" / name)


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    key: str | None = None


Launcher = Callable[[Layout, int, Path], Launch]  # from the layout, a port and an empty working folder


def gpupool(layout: Layout, port: int, scratch: Path, *, quantization: str | None = None) -> Launch:
    engine = {
        "model_id": str(layout.model),
        "alias": SERVED_NAME,
        "threads": THREADS,
        "quantization": quantization,
        "draft_tokens": 0,  # A small model repeats itself, so drafts would flatter it.
    }
    (scratch / "config.yaml").write_text(json.dumps({"engines": {"llm": engine}}))
    command = [sys.executable, "-m", "gpupool", "up", "--config", "config.yaml", "--port", str(port)]
    key = secrets.token_urlsafe()
    return Launch([*command, "--data-dir", str(scratch / "data")], {"GPUPOOL_ADMIN_KEY": key}, key)


def llamacpp(
    layout: Layout, port: int, scratch: Path, *, kind: str = "f16", flags: tuple[str, ...] = ()
) -> Launch:
    script = Path(__file__).resolve().with_name("peer_llamacpp.py")
    sizes = f"--port {port} --threads {THREADS} --slots {AT_ONCE} --context {CONTEXT}".split()
    return Launch([layout.program("llamacpp", "python"), str(script), str(layout.gguf(kind)), *sizes, *flags])


def ollama(layout: Layout, port: int, scratch: Path) -> Launch:
    env = {
        "HOME": str(scratch),  # It keeps a key pair there.
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(layout.converted / "ollama"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": str(AT_ONCE),
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT),
        "OLLAMA_KEEP_ALIVE": "-1",
    }
    return Launch([layout.program("ollama", "ollama"), "serve"], env)


def vllm(layout: Layout, port: int, scratch: Path, *, flags: str) -> Launch:
    options = f"--host 127.0.0.1 --port {port} --served-model-name {SERVED_NAME} --max-model-len {CONTEXT}"
    # Its default pages of 128 tokens would leave up to a quarter of the shared prompt out of the cache.
    options += f" --enable-prefix-caching --block-size 32 --disable-uvicorn-access-log {flags}"
    env = {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, psutil.Process().cpu_affinity()[:THREADS])),
        "HF_HUB_OFFLINE": "1",
    }
    return Launch([layout.program("vllm", "vllm"), "serve", str(layout.model), *options.split()], env)


SERVERS: dict[str, Launcher] = {
    "gpupool": gpupool,
    "llamacpp": llamacpp,
    "ollama": ollama,
    "vllm": partial(vllm, flags="--dtype float32 --enforce-eager"),
    "gpupool-int8": partial(gpupool, quantization="int8"),
    "llamacpp-q8_0": partial(llamacpp, kind="q8_0"),
    "gpupool-int4": partial(gpupool, quantization="int4"),
    "llamacpp-q4_0": partial(llamacpp, kind="q4_0"),
    # Which configuration is quickest depends on the processor. These run only when they are named.
    "vllm-compiled": partial(vllm, flags="--dtype float32"),
    "llamacpp-no-flash": partial(llamacpp, flags=("--no-flash",)),
    "llamacpp-unified": partial(llamacpp, flags=("--unified",)),
    "vllm-bfloat16": partial(vllm, flags="--dtype bfloat16 --enforce-eager"),
}
QUANTISED = {"gpupool-int8": 8, "llamacpp-q8_0": 8, "gpupool-int4": 4, "llamacpp-q4_0": 4}  # bits


@contextmanager
def running(
    name: str, layout: Layout, ready: Callable[[Endpoint], object]
) -> Iterator[tuple[Endpoint, Launch]]:
    """Start a server on loopback, wait until `ready` raises no more, and end all its processes on leaving."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = layout.root / "logs" / f"{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, log.open("wb") as output:
        launch = SERVERS[name](layout, port, Path(scratch))
        if not Path(launch.command[0]).exists():
            raise GpupoolError(f"{name} is not installed in {layout.root}: run `peers.py setup`")
        process = psutil.Popen(
            launch.command,
            env=os.environ | launch.env,
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            with Endpoint(Address(api_url(f"127.0.0.1:{port}"), launch.key)) as endpoint:
                _wait(process, partial(ready, endpoint), log)
                yield endpoint, launch
        finally:
            _stop(process)


def _wait(process: psutil.Popen, ready: Callable[[], object], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(EndpointError):
            ready()
            return
        time.sleep(0.5)
    raise GpupoolError(f"The server did not start: see {log}")


def _stop(process: psutil.Popen) -> None:
    if process.poll() is not None:
        return
    family = [process, *process.children(recursive=True)]
    process.terminate()
    _, alive = psutil.wait_procs(family, timeout=20)
    for member in alive:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(alive, timeout=20)
