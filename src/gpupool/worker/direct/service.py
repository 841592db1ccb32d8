"""A worker's `TaskService`: checks tickets and the owner's key, and brings tasks to the desk."""

import asyncio
import hmac
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from gpupool.api.service import Caller, CredentialError, ModelCard
from gpupool.host.logs import request_id
from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.media import ModelType
from gpupool.protocol.task_types import check_type, needed_type, serves
from gpupool.protocol.tasks import Task
from gpupool.protocol.tickets import TICKET_PREFIX, TicketError, read_ticket, usable_models
from gpupool.protocol.timing import Timing
from gpupool.worker.direct.stream import DirectStream
from gpupool.worker.worker import Worker

_OWNER = Caller("owner")  # no key of a server has this id, so the owner's prefix cache is apart


class DirectService:
    def __init__(self, worker: Worker, worker_id: str, owner_key: str | None, timing: Timing) -> None:
        self.worker = worker
        self.worker_id = worker_id
        self.secret = secrets.token_bytes(32)  # never stored, so a restart ends every ticket
        self._owner_key = owner_key
        self._timing = timing
        self._started = int(time.time())
        self._streams: set[DirectStream] = set()

    async def authenticate(self, credential: str) -> Caller | None:
        if self._owner_key and credential.isascii() and hmac.compare_digest(credential, self._owner_key):
            return _OWNER
        if not credential.startswith(TICKET_PREFIX):
            raise CredentialError("A worker takes only a ticket from its server, or its own direct.api_key.")
        try:
            ticket = read_ticket(credential, self.secret, self.worker_id, time.time())
        except TicketError as error:
            raise CredentialError(f"{error} Ask the server for another.") from None
        return Caller(ticket.key_id, models=ticket.models)

    def usable(self, caller: Caller) -> list[ModelStatus]:
        return usable_models(self.worker.status(), caller.models)

    def only_model(self, needed: ModelType, caller: Caller) -> str:
        """For a request that names none."""
        able = [model for model in self.usable(caller) if serves(model.type, needed)]
        names = [model.names[0] for model in [each for each in able if each.type == needed] or able]
        if not names:
            raise TaskError(
                "unavailable", f"This worker has no {needed} model for this key now. Ask the server."
            )
        if len(names) > 1:
            raise TaskError("invalid_request", f"Name a `model`: {', '.join(names)}.", "model")
        return names[0]

    async def models(self, caller: Caller) -> Sequence[ModelCard]:
        cards = {
            name.casefold(): ModelCard(name, self._started, model.context)
            for model in self.usable(caller)
            if model.context is not None
            for name in model.names
        }
        return list(cards.values())

    @asynccontextmanager
    async def run(self, task: Task, caller: Caller) -> AsyncIterator[DirectStream]:
        desk = self.worker.desk
        needed = needed_type(task)
        name = self._permitted(task.model or self.only_model(needed, caller), caller)
        for model in self._called(name, caller):
            check_type(name, model.type, needed)
        task = replace(task, model=await desk.wait_for(name), request_id=request_id.get())
        cancel = partial(desk.cancel, task.id, task.attempt)
        route = desk.route(task.model) or (self.worker.status().name,)
        stream = DirectStream(task, route, self._timing.beats(self._timing.unread), cancel)
        desk.submit(task, stream.deliver)
        self._streams.add(stream)
        try:
            await stream.open()
            yield stream
        finally:
            self._streams.remove(stream)
            cancel()

    async def watch(self) -> NoReturn:
        """End the tasks whose clients have stopped reading."""
        while True:
            await asyncio.sleep(self._timing.beat)
            for stream in self._streams:
                stream.beat()

    def _permitted(self, name: str, caller: Caller) -> str:
        """Settled before the desk hears of it, since asking for a model can put out another."""
        if caller.models is None or name.casefold() in caller.models:
            return name
        for model in self._called(name, caller):
            return model.names[0]
        message = f"This key may not use the model {name[:200]!r}. GET /v1/models lists those that it may."
        raise TaskError("forbidden", message, "model")

    def _called(self, name: str, caller: Caller) -> list[ModelStatus]:
        return [model for model in self.usable(caller) if name.casefold() in map(str.casefold, model.names)]
