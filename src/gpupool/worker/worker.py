"""A worker: its models, and the outbound link that offers them to a server."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from gpupool.host.processes import python_module
from gpupool.protocol.events import Event
from gpupool.protocol.frames import LINK_PATH, Status, ToWorker
from gpupool.protocol.timing import Timing
from gpupool.transport.dial import dial
from gpupool.transport.link import Link, VersionMismatch, encode
from gpupool.transport.pieces import LinkError
from gpupool.worker.model import Model
from gpupool.worker.session import Session

log = logging.getLogger(__name__)

ENGINE_PROGRAM = tuple(python_module("gpupool.worker.child"))
_FRAMES: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
_LONGEST_RETRY = 30.0  # seconds


@dataclass(frozen=True)
class Uplink:
    """How a worker reaches its server."""

    url: str
    token: str = field(repr=False)
    direct: bool  # ignore the proxy variables
    first_retry: float  # seconds before a lost link is tried again
    report_interval: float  # seconds between reports of a status that has not changed


class Worker:
    def __init__(
        self, name: str, region: str, uplink: Uplink, timing: Timing, program: Sequence[str] = ENGINE_PROGRAM
    ) -> None:
        self._name = name
        self._region = region
        self._uplink = uplink
        self._timing = timing
        self._program = program
        self._models: dict[str, Model] = {}
        self._loading = asyncio.Lock()
        self._session: Session | None = None
        self._group = asyncio.TaskGroup()
        self._tasks: list[asyncio.Task[None]] = []

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Stay linked to the server. Leaving ends every engine's process."""
        async with self._group:
            self._tasks += [self._group.create_task(work) for work in (self._stay_linked(), self._beat())]
            yield
            for task in self._tasks:
                task.cancel()

    def add(self, keys: Mapping[str, Any]) -> Model:
        """Start loading a model, from its engine keys. Its alias, or else its id, must be new here."""
        model = Model(keys, self._program, self._timing, self._deliver, self._report)
        self._models[model.name] = model
        self._tasks.append(self._group.create_task(model.run(self._loading)))
        self._report()
        return model

    def discard(self, model: Model) -> None:
        """Stop listing a model that could not be loaded."""
        del self._models[model.name]
        self._report()

    async def _stay_linked(self) -> NoReturn:
        uplink = self._uplink
        wait = uplink.first_retry
        while True:
            try:
                async with dial(uplink.url + LINK_PATH, uplink.token, direct=uplink.direct) as socket:
                    link = Link(socket, _FRAMES, self._timing)
                    await link.greet(ours="worker", theirs="server")
                    wait = uplink.first_retry
                    await self._serve(link)
            except VersionMismatch:
                raise
            except LinkError as error:
                log.warning("No link to the server (%s). Trying again", error)
            await asyncio.sleep(wait * random.uniform(0.5, 1.0))  # a restarted server is not stampeded
            wait = max(wait, min(2 * wait, _LONGEST_RETRY))

    async def _serve(self, link: Link[ToWorker]) -> None:
        self._session = session = Session(link, self._models, self._timing)
        try:
            self._report()
            await link.run(session.handle)
        finally:
            self._session = None
            session.close()

    async def _beat(self) -> NoReturn:
        beats = 0
        while True:
            await asyncio.sleep(self._timing.beat)
            beats += 1
            if beats % self._timing.beats(self._uplink.report_interval) == 0:
                self._report()
            for model in self._models.values():
                model.beat()
            if self._session:
                self._session.beat()

    def _deliver(self, events: list[Event]) -> None:
        if self._session:
            self._session.deliver(events)

    def _report(self) -> None:
        if self._session:
            models = tuple(model.status for model in self._models.values())
            self._session.link.send(encode(Status(self._name, self._region, models)))
