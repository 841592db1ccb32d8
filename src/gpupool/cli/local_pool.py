"""A server and one worker in one process, joined by the real link."""

import asyncio
import errno
import ipaddress
import json
import logging
import socket
from urllib.request import getproxies

from gpupool.cli.terminal import inert, tell
from gpupool.client.address import api_url
from gpupool.config import LLMConfig, WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.errors import GpupoolError, ModelError
from gpupool.host.shell import command_line
from gpupool.host.signals import stop_requests
from gpupool.host.sockets import listen
from gpupool.protocol.timing import Timing
from gpupool.server.bus import LocalBus
from gpupool.server.credentials import Credentials
from gpupool.server.serve import serve
from gpupool.worker.catalog import shortlist
from gpupool.worker.logs import log_to_stderr
from gpupool.worker.model import Model
from gpupool.worker.survey import survey_machine
from gpupool.worker.worker import Uplink, Worker

_WORKER_ID = "local"


def run_local_pool(config: WorkerConfig, data: DataDir, host: str, port: int, public_url: str | None) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    log_to_stderr(logging.getLevelNamesMapping()[config.log_level.upper()])
    public_api = None if public_url is None else str(api_url(public_url))
    with _listen(host, port) as listener:
        try:
            asyncio.run(_run(config, data, listener, public_api))
        except ExceptionGroup as group:
            cause: Exception = group
            while isinstance(cause, ExceptionGroup) and len(cause.exceptions) == 1:
                cause = cause.exceptions[0]
            raise cause from None


async def _run(config: WorkerConfig, data: DataDir, listener: socket.socket, public_api: str | None) -> None:
    url, key, timing = _own_url(listener), data.admin_key(), Timing()
    credentials = Credentials(key)
    uplink = Uplink(
        url,
        credentials.enrol(_WORKER_ID),
        direct=True,
        first_retry=config.poll_interval,
        report_interval=config.heartbeat_interval,
    )
    worker = Worker(config.name, config.region, uplink, timing)

    async def start() -> None:
        named = [llm for llm in config.engines.llm if llm.model_id]
        models = await _load_named(worker, config, named) if named else [await _load_best(worker, config)]
        await dispatcher.wait_for(models[-1].name)
        data.remember_url(url)
        _say(_welcome(models, url, public_api, key))

    with stop_requests() as stop:
        async with (
            serve(listener, credentials, LocalBus(), timing) as dispatcher,
            worker.running(),
            asyncio.TaskGroup() as group,
        ):
            starting = group.create_task(start())
            try:
                await stop.wait()
            finally:
                starting.cancel()
                dispatcher.stop()  # before the worker goes, so that clients hear the real reason


async def _load_named(worker: Worker, config: WorkerConfig, entries: list[LLMConfig]) -> list[Model]:
    """One that fails stops no other, but at least one must load."""
    models = [worker.add(config.engine_keys(llm)) for llm in entries]
    loaded: list[Model] = []
    for model in models:
        _say(f"Loading {model.status.model} ...")
        try:
            await model.loaded()
        except ModelError as error:
            if not loaded and model is models[-1]:
                raise
            tell(f"Going on without {model.name}: {error}")
        else:
            loaded.append(model)
    return loaded


async def _load_best(worker: Worker, config: WorkerConfig) -> Model:
    _say("Measuring this machine to choose a model (--model names one) ...")
    machine = await survey_machine(config.gpu.device_id, config.gpu.max_memory_gb)
    _say(f"{machine.device}: {machine.memory_bytes / 2**30:.1f} GB free, {machine.bandwidth / 1e9:.0f} GB/s")
    keys = config.engine_keys(config.engines.llm[0] if config.engines.llm else LLMConfig())
    untried = shortlist(machine)
    while True:
        model = worker.add(keys | {"model_id": untried.pop(0)})
        _say(f"Loading {model.status.model} ...")
        try:
            await model.loaded()
        except ModelError as error:
            if not untried:
                raise
            tell(f"Passing over {model.status.model}: {error}")
            worker.discard(model)
        else:
            return model


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except (OSError, UnicodeError) as error:
        number, cause = (error.errno, error.strerror) if isinstance(error, OSError) else (None, "not a host")
        if number == errno.EADDRINUSE:
            fix = "Stop the program that uses it, or choose another with --port"
        elif number == errno.EACCES:
            fix = "Choose another --port, above 1023"
        else:
            fix = "Give --host one of this machine's addresses"
        raise GpupoolError(f"Cannot listen on {host} port {port}: {cause}. {fix}.") from None


def _own_url(listener: socket.socket) -> str:
    """How this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        host = "127.0.0.1" if address.version == 4 else "::1"
    return f"http://{host}:{port}" if address.version == 4 else f"http://[{host}]:{port}"


def _welcome(models: list[Model], url: str, public_api: str | None, key: str) -> str:
    request = {"model": models[0].name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    curl = ["curl", f"{url}/v1/chat/completions", *(("--noproxy", "*") if getproxies() else ())]
    curl += ["-H", f"Authorization: Bearer {key}", "-H", "Content-Type: application/json"]
    curl += ["-d", json.dumps(request)]
    rows = [
        f"Model:   {model.name} ({info.device}, {info.kernels} kernels, {info.context:,} tokens of context)"
        for model in models
        if (info := model.status.info)
    ]
    rows += [f"URL:     {url}/v1", *([f"Public:  {public_api}"] if public_api else []), f"Key:     {key}"]
    return "\n".join(["", "gpupool is ready. Ctrl-C stops it.", "", *rows, "", command_line(curl), ""])


def _say(text: str) -> None:
    print(inert(text), flush=True)
