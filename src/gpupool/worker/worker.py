"""A worker: it lends its models to a server for as long as its owner's rules allow."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn, TypeVar

from gpupool.config import WorkerConfig
from gpupool.config.datadir import DataDir
from gpupool.errors import ModelError
from gpupool.host.processes import python_module
from gpupool.protocol.frames import Assign, Direct, Hardware, Status, ToWorker, Unload
from gpupool.protocol.media import ModelType
from gpupool.protocol.rings import Hop, Ping, Pong
from gpupool.protocol.timing import Timing
from gpupool.transport.link import Link, encode
from gpupool.worker.consignment import Consignment
from gpupool.worker.control import LocalModel, LocalStatus, Request, serve_control
from gpupool.worker.desk import Desk
from gpupool.worker.engine_process import run_errand
from gpupool.worker.hardware import describe_hardware
from gpupool.worker.hops import Hops
from gpupool.worker.model import Model, Surroundings
from gpupool.worker.named import named_models
from gpupool.worker.pipe import FindModel, Found
from gpupool.worker.placement import Space
from gpupool.worker.session import Session
from gpupool.worker.shelf import Shelf
from gpupool.worker.stance import Stance
from gpupool.worker.uplink import Uplink

log = logging.getLogger(__name__)

ENGINE_PROGRAM = tuple(python_module("gpupool.worker.child"))
_Result = TypeVar("_Result")
_FREE_WITHIN = 5.0  # seconds
_LAST_WORDS = 1.0  # seconds for the server to hear of the tasks that a stopping worker hands over
_AFTERGLOW = 3.0  # seconds for which the driver's figures may still show our own work


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        data: DataDir,
        uplink: Uplink,
        timing: Timing,
        program: Sequence[str] = ENGINE_PROGRAM,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.direct: Direct | None = None
        self._config = config
        self._data = data
        self._uplink = uplink
        self._timing = timing
        self._boot = secrets.token_hex(8)
        self._hardware: Hardware | None = None
        self._stance = Stance(config, data, clock, self._lending_changed)
        self._shelf = Shelf(config, timing, program, self._take_measure)
        self._hops = Hops(timing, self._report)
        self._program = program
        self._peer_host: str | None = None  # where it listens for hops
        self._reporting = True
        self._session: Session | None = None
        self._sent = self._received = 0  # bytes, on earlier links
        self._held_back: set[Model] = set()
        self.desk = Desk(self._shelf, config.load_control, timing, self._stance.decide)
        self.pool = Consignment(config, self._shelf, uplink, self._model)

    @asynccontextmanager
    async def running(self, stop: asyncio.Event | None = None) -> AsyncIterator[None]:
        """Lend until the block is left or `stop` is set, as the owner's "stop" request does."""
        stance = self._stance
        stance.stop = stop or stance.stop
        await asyncio.to_thread(stance.lookout.start)
        self._hardware = describe_hardware(stance.lookout.cards)
        async with serve_control(self._data, self._obey), asyncio.TaskGroup() as group:
            link = self._uplink.stay_linked(self._serve, self._timing)
            chores = self._shelf.run(), self._hops.run(), link, self._beat(), self._look(), stance.heed_stop()
            tasks = [group.create_task(chore) for chore in chores]
            stance.check_pause()
            try:
                yield
            finally:
                stance.obey("stop")
                await self._freed()
                if self._session:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._session.emptied(), _LAST_WORDS)
                for task in tasks:
                    task.cancel()

    def add(self, keys: Mapping[str, Any], kind: ModelType = "llm", on_demand: bool = False) -> Model:
        """Serve a model, from its engine keys. Its alias, or else its id, must be new here."""
        model = self._model(kind, keys)
        model.on_demand = model.announced = on_demand
        self._shelf.add(model)
        self._report()
        return model

    def add_named(self) -> list[Model]:
        """Serve what the settings name."""
        return [self.add(keys, kind) for kind, keys in named_models(self._config)]

    def discard(self, model: Model) -> None:
        if model in self._shelf.models:
            self._shelf.remove(model)
            self._report()

    def survey(self) -> None:
        """Measure the machine whenever lending starts. Call it before adding a model."""
        self._shelf.stock.surveys = True
        self._shelf.stir()

    async def measured(self) -> Space:
        """Raises `ModelError` if no model can run here."""
        return await self._shelf.stock.measured()

    def serve_pool(self) -> None:
        """Hold the models that the server assigns."""
        self.pool.open = True
        self.survey()
        if self.pool.assign.id:
            self._handle(self.pool.assign)

    async def find_model(self, keys: Mapping[str, Any], candidates: list[str]) -> Found | None:
        """The first that could be downloaded."""
        errand = FindModel(dict(keys), candidates)
        try:
            return await self.while_lending(
                lambda: run_errand(self._program, errand, Found, "finding a model")
            )
        except ModelError as error:
            log.debug("No model to offer: %s", error)
            return None

    async def until_lending(self) -> None:
        await self._stance.until_lending()

    async def while_lending(self, work: Callable[[], Coroutine[Any, Any, _Result]]) -> _Result:
        """Do something that uses the card. If lending ends first, it is cancelled, and begun again later."""
        while True:
            await self.until_lending()
            task = asyncio.create_task(work())
            self._shelf.stock.track(task, task)
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
            if not task.cancelled():
                return task.result()

    def status(self) -> Status:
        config = self._config
        return Status(
            config.name,
            config.region,
            tuple(model.status for model in self._shelf.models),
            self._stance.lending,
            self._boot,
            self._hardware,
            config.country,
            config.city,
            self.direct,
            self.pool.assign.id,
            self.pool.capacity,
            self._hops.peer,
            self._hops.reaches,
        )

    def _model(self, kind: ModelType, keys: Mapping[str, Any]) -> Model:
        seats = self._config.load_control.max_concurrent_jobs
        around = Surroundings(self._timing, self._hops, seats, self.desk.deliver, self._model_changed)
        return Model(kind, {**keys, "storage_ledger": str(self._data.path)}, around)

    def _take_measure(self) -> None:
        self.pool.take_measure()
        self._report()

    def _tend_listener(self) -> None:
        """Peers can connect only while it holds layers."""
        peer, models = self._config.peer, self._shelf.models
        holds = any(each.status.layers and each.status.state in ("loading", "ready") for each in models)
        local = self._session.link.local_host if self._session else self._peer_host
        host = (peer.host or local) if holds and peer.enabled else None
        if host != self._peer_host:
            self._peer_host = host
            self._hops.stop_listening()
            if host:
                self._hops.listen(host, peer.port or 0)

    def _model_changed(self, model: Model) -> None:
        seats, info = self._config.load_control.max_concurrent_jobs, model.status.info
        if seats and info and seats < info.max_batch and model not in self._held_back:
            self._held_back.add(model)
            log.warning(
                "load_control.max_concurrent_jobs is %d, which holds batching back: %s could run %d at once",
                seats,
                model.name,
                info.max_batch,
            )
        if self._reporting:  # else new layers may follow at once, before a closed `peer.port` is free again
            self._tend_listener()
        self._report()

    def _lending_changed(self, why_not: str | None) -> None:
        if why_not is None:
            self._shelf.open()
            self._report()
        else:
            self._report()  # first, so that the tasks are not sent straight back
            self._shelf.close(f"The machine stopped lending: {why_not}.")

    async def _obey(self, request: Request) -> LocalStatus:
        self._stance.obey(request)
        if request == "pause":
            await self._freed()
        link, rest = self._session and self._session.link, self.desk.quota.rest(time.monotonic())
        return LocalStatus(
            name=self._config.name,
            pid=os.getpid(),
            lending=self._stance.lending,
            resting=rest.message if rest else None,
            linked=link is not None,
            models=tuple(LocalModel(model.status, dict(+model.work.lanes)) for model in self._shelf.models),
            processes=sum(not task.done() for task in self._shelf.processes),
            tasks_finished=self.desk.finished,
            sent_bytes=self._sent + self._hops.sent_bytes + (link.sent_bytes if link else 0),
            received_bytes=self._received + self._hops.received_bytes + (link.received_bytes if link else 0),
        )

    async def _freed(self) -> None:
        if processes := self._shelf.processes:
            await asyncio.wait(processes, timeout=_FREE_WITHIN)

    async def _serve(self, link: Link[ToWorker]) -> None:
        self._session = session = Session(link, self.desk, self._timing)
        try:
            self._hops.link_up(link)
            self._tend_listener()
            self._report()
            await link.run(self._handle)
        finally:
            self._hops.link_down()
            self._session = None
            self._sent += link.sent_bytes
            self._received += link.received_bytes
            session.close()

    def _handle(self, frame: ToWorker) -> None:
        if isinstance(frame, Hop | Ping | Pong):
            self._hops.handle(frame)
        elif isinstance(frame, Assign):
            self._reporting = False  # no `Status` may show it half done
            self.pool.apply(frame)
            self._tend_listener()
            self._reporting = True
            self._report()
        elif isinstance(frame, Unload):
            self.pool.unload(frame.model)
        elif self._session:
            self._session.handle(frame)

    async def _beat(self) -> NoReturn:
        beats = 0
        while True:
            await asyncio.sleep(self._timing.beat)
            beats += 1
            self._stance.check_pause()
            if beats % self._timing.beats(self._config.heartbeat_interval) == 0:
                self._report()
            self._shelf.beat()
            if self._session:
                self._session.beat()

    async def _look(self) -> NoReturn:
        """Apart from the beat, which a slow driver must not hold up."""
        while True:
            await asyncio.sleep(self._timing.beat)
            await asyncio.to_thread(self._stance.lookout.look, self._shelf.activity(_AFTERGLOW))
            self._stance.decide()

    def _report(self) -> None:
        if self._session and self._reporting:
            self._session.link.send(encode(self.status()))
