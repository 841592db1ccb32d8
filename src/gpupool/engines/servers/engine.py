"""An engine whose model another server runs. It launches that server, or attaches to it."""

import asyncio
import hashlib
import logging
import secrets
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from gpupool.config import DEFAULT_ENGINE_CONFIGS, ConfigError, LLMConfig
from gpupool.engines.base import EventSink
from gpupool.engines.failures import NOT_LOADED, UNLOADED
from gpupool.engines.llm import LLMBaseEngine
from gpupool.engines.servers.backend import Backend, attached_url
from gpupool.engines.servers.client import Client
from gpupool.engines.servers.connection import find_model, wait_ready
from gpupool.engines.servers.launch import LOOPBACK, QUIET, Berth, Weights
from gpupool.engines.servers.service import Service
from gpupool.engines.servers.supervisor import Log, supervised
from gpupool.errors import ModelError
from gpupool.host.sockets import listen
from gpupool.protocol.events import Event, Failed, TaskError
from gpupool.protocol.models import EngineInfo
from gpupool.protocol.tasks import GenerateTask, Task

log = logging.getLogger(__name__)


class ServerEngine(LLMBaseEngine):
    """While it is loaded, a thread of its own runs an event loop, which holds the server and the tasks."""

    backend: ClassVar[type[Backend]]

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__(config)
        self._keys = keys = LLMConfig.parse({"backend": self.backend.name} | _given(self.config))
        if keys.backend not in (self.backend.name, "auto", "native"):
            raise ConfigError(f"{type(self).__name__} cannot run the {keys.backend} backend.")
        self._backend = self.backend(keys)
        self._url = attached_url(keys, self.backend.name)
        if not self._url:
            self.config["model_id"] = keys.model_id or DEFAULT_ENGINE_CONFIGS["llm"]["model_id"]
        self._loading = threading.Lock()
        self._thread: threading.Thread | None = None
        self._life: asyncio.Task[None] | None = None
        self._service: Service | None = None
        self._handing = threading.Lock()  # a task goes to the loop only while the loop will still see it
        self._error: ModelError | None = None

    @classmethod
    def why_unavailable(cls) -> str | None:
        return cls.backend(LLMConfig()).why_not()

    def load_model(self) -> None:
        with self._loading:
            if self.loaded:
                return
            self._stop()
            backend = self._backend
            launch = None if self._url else (backend.find(), backend.fetch(self.config["model_id"]))
            begun: Future[asyncio.Task[None]] = Future()
            ready: Future[None] = Future()
            self._error = None
            self._thread = threading.Thread(
                target=asyncio.run, args=[self._live(launch, begun, ready)], name="backend", daemon=True
            )
            self._thread.start()
            self._life = begun.result()
            try:
                ready.result()
            except BaseException:  # Ctrl-C too
                self._stop()
                raise

    def unload_model(self) -> None:
        with self._loading:
            self._stop()

    def wait(self) -> None:
        super().wait()
        if self._error:
            raise self._error

    def describe(self) -> EngineInfo:
        if (service := self._service) is None:
            raise TaskError(NOT_LOADED.code, NOT_LOADED.message)
        return EngineInfo(
            model=self.config["model_id"],
            alias=self._keys.alias,
            device=self.device,
            kernels="tuned",
            context=service.dialect.context,
            max_batch=service.dialect.seats.count,
            spilled_bytes=0,
            fingerprint=service.fingerprint,
            sees=service.dialect.sees,
        )

    def submit(self, task: Task, sink: EventSink) -> None:
        failure = Failed("invalid_request", f"The {self.backend.name} backend only generates text.")
        if isinstance(task, GenerateTask):
            with self._handing:
                if self._service and self._life:
                    self._life.get_loop().call_soon_threadsafe(self._service.submit, task, sink)
                    return
            failure = NOT_LOADED
        sink([Event(task.id, task.attempt, 0, failure)])

    def cancel(self, task_id: str) -> None:
        with self._handing:
            if self._service and self._life:
                self._life.get_loop().call_soon_threadsafe(self._service.cancel, task_id)

    def supports_prefix_caching(self) -> bool:
        return self._backend.caches_prefixes

    def supports_batch_inference(self) -> bool:
        return self._backend.batches

    def _cache_counts(self) -> tuple[int, int]:
        return (service.dialect.cached, service.dialect.computed) if (service := self._service) else (0, 0)

    def _stop(self) -> None:
        if self._life and self._thread:
            with suppress(RuntimeError):  # its loop has ended already
                self._life.get_loop().call_soon_threadsafe(self._life.cancel)
            self._thread.join()
            self._life = self._thread = None

    async def _live(
        self, launch: tuple[Path, Weights] | None, begun: Future[asyncio.Task[None]], ready: Future[None]
    ) -> None:
        life = asyncio.current_task()
        assert life
        begun.set_result(life)
        with suppress(asyncio.CancelledError):
            async with AsyncExitStack() as stack:
                stack.callback(self._stopped.set)
                try:
                    service, output = await self._open(stack, launch)
                except Exception as error:  # noqa: BLE001 (`load_model` raises it)
                    ready.set_exception(error)
                    await asyncio.Future()
                self._service, self.loaded = service, True
                ready.set_result(None)
                await self._serve(service, output)

    async def _serve(self, service: Service, output: Log | None) -> None:
        ending = UNLOADED
        try:
            await (output.ended if output else asyncio.Event()).wait()
            assert output
            self._error = ModelError(f"{self.backend.title} stopped. Its last lines:{output.tail()}")
            log.error("%s", self._error)
            ending = Failed("engine_crashed", f"{self.backend.title} stopped in the middle of the request.")
        finally:
            with self._handing:
                self._service = None
            await service.close(ending)

    async def _open(
        self, stack: AsyncExitStack, launch: tuple[Path, Weights] | None
    ) -> tuple[Service, Log | None]:
        keys, backend, name = self._keys, self._backend, self.config.get("model_id")
        url, key, output = self._url or "", keys.api_key, None
        # Nothing says that an attached server has the same weights as another machine's.
        identity: tuple[object, ...] = (socket.gethostname(), url, name)
        with TemporaryDirectory() as folder:
            if launch:
                program, weights = launch
                berth = Berth(str(name), _free_port(backend.port), secrets.token_hex(24), Path(folder))
                plan = backend.launch(weights, berth)
                running = supervised([str(program), *plan.arguments], QUIET | plan.env, berth.key)
                url, key = f"http://{LOOPBACK}:{berth.port}", berth.key
                output = await stack.enter_async_context(running)
                identity = (weights.digest, keys.dtype, keys.vllm.dtype, keys.quantization)
            client = await stack.enter_async_context(aclosing(Client(backend.title, url, key)))
            try:
                await wait_ready(client, backend.dialect, output)
                model = await find_model(client, backend.dialect, name)
                dialect = backend.dialect(client, model, keys, backend.seats)
                await dialect.meet()
            except TaskError as error:
                advice = f"Its last lines:{output.tail()}" if output else "Check it, and server_url."
                raise ModelError(f"Cannot use the server at {url}. {error} {advice}") from None
        if output:
            output.started()
        self.config["model_id"] = name or model.id
        self.device = backend.device if launch else "attached"
        fingerprint = hashlib.sha256(repr((backend.name, *identity)).encode()).hexdigest()[:32]
        return Service(dialect, fingerprint, launched=bool(launch)), output


def _given(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _free_port(wanted: int | None) -> int:
    try:
        with listen(LOOPBACK, wanted or 0) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise ConfigError(f"Cannot use port {wanted}: {error.strerror}. Change or remove that key.") from None
