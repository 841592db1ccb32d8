"""The server's `TaskService`: holds each key to its limits, dispatches, and records what was used."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from itertools import chain
from typing import NoReturn

from msgspec.structs import replace

from gpupool.api.service import Caller, ModelCard
from gpupool.protocol.events import TaskError
from gpupool.protocol.tasks import Task
from gpupool.server.bus import Presence
from gpupool.server.dispatch import Dispatcher, Stream
from gpupool.server.keys.ledger import Account, Amounts, Ledger
from gpupool.server.keys.quotas import Quotas
from gpupool.server.keys.registry import Key, Keys
from gpupool.server.keys.rules import Rate, over_budget, over_rate, over_slots, permits
from gpupool.server.store.database import Database
from gpupool.server.terms import LIVE, Terms

INTERVAL = 2.0  # seconds between batches of usage, and between readings of the keys
_LAST_CHANCE = 60.0  # seconds that a shutdown waits for a locked database
_SETTLE_SECONDS = 2.0
_LEAST_INTERVAL = 0.05  # seconds between batches that are written early
_LONGEST_NAME = 256  # characters kept of a model's or a worker's name

log = logging.getLogger(__name__)


class Meter:
    def __init__(self, dispatcher: Dispatcher, keys: Keys, db: Database, interval: float = INTERVAL) -> None:
        self._dispatcher = dispatcher
        self._keys = keys
        self._interval = interval
        self._ledger = Ledger(db)
        self._quotas = Quotas(db, dispatcher.timing) if db.shared else None
        self._spending = asyncio.Event()  # a key with a budget has usage that other replicas should know of
        self._rates: defaultdict[str, Rate] = defaultdict(Rate)  # these three go by key
        self._live: Counter[str] = Counter()
        self._streams: defaultdict[str, set[Stream]] = defaultdict(set)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keeps in step with the database. Leave the block only once every task has ended."""
        await self._sync()
        try:
            async with asyncio.TaskGroup() as group:
                shared = (self._quotas.keep(), self._keep_sharing()) if self._quotas else ()
                tasks = [group.create_task(chore) for chore in (self._keep_syncing(), *shared)]
                yield
                for task in tasks:
                    task.cancel()
        finally:
            await self._write_the_rest()

    async def authenticate(self, credential: str) -> Caller | None:
        return await self._keys.authenticate(credential)

    async def models(self, caller: Caller) -> Sequence[ModelCard]:
        return [card for card in await self._dispatcher.models(caller) if self.may_use(caller, card.id)]

    def may_use(self, caller: Caller, model: str) -> bool:
        if caller.models is None:
            return True
        pool = self._dispatcher.pool
        added = (each.names for each in pool.catalogue.models if each.added_at)  # even if no worker holds it
        offered = (offer.model.names for offer in pool.sorts.samples())
        return permits(caller.models, model, chain(added, offered))

    async def admit(self, caller: Caller, model: str | None) -> None:
        """Charges one request for work that runs later or elsewhere, or raises `TaskError`."""
        await self._charge(await self.check(caller, model))

    @asynccontextmanager
    async def run(self, task: Task, caller: Caller, terms: Terms = LIVE) -> AsyncIterator[Stream]:
        """Jobs and batch lines spend the budget, but take neither a slot nor a share of the rate."""
        key = await self.check(caller, task.model or None)  # dispatch chooses among those that it may use
        slots = int(terms.lane == "live")
        if slots:
            self._check_slots(key)
        self._live[caller.key_id] += slots
        try:
            with self._quotas.slot() if self._quotas and key.max_concurrent else nullcontext() as slot:
                if slots:
                    await self._charge(key, slot)
                salted = replace(task, cache_salt=caller.key_id)
                async with self._dispatcher.run(salted, caller, terms) as stream:
                    first = stream.worker
                    self._streams[caller.key_id].add(stream)
                    try:
                        yield stream
                    finally:
                        self._streams[caller.key_id].remove(stream)
                        self._record(caller, stream, first)
                        if key.token_budget is not None:
                            self._spending.set()
        finally:
            self._live[caller.key_id] -= slots

    async def settle(self) -> None:
        """Writes what has been counted, for a report. One that cannot wait for that lags instead."""
        with suppress(TaskError, TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS):
                await self._ledger.flush()

    async def check(self, caller: Caller, model: str | None) -> Key:
        """Charges nothing. Raises `TaskError` unless the key is in force, with the model and tokens left."""
        key = await self._keys.key(caller.key_id)
        if key is None:
            raise TaskError("forbidden", "The key has expired or been revoked. Ask the admin for a new one.")
        if model is not None and not self.may_use(key.caller, model):
            message = (
                f"This key may not use the model {model[:200]!r}. GET /v1/models lists those that it may."
            )
            raise TaskError("forbidden", message, "model")
        if key.token_budget is not None and self._spent(caller.key_id) >= key.token_budget:
            raise over_budget(key.token_budget)
        return key

    def _spent(self, key_id: str) -> int:
        under_way = (each.prompt_tokens + sum(each.shares.values()) for each in self._streams[key_id])
        return self._ledger.spent(key_id) + sum(under_way)

    def _check_slots(self, key: Key) -> None:
        if key.max_concurrent is not None and self._live[key.caller.key_id] >= key.max_concurrent:
            raise over_slots(key.max_concurrent)

    async def _charge(self, key: Key, slot: str | None = None) -> None:
        if self._quotas:
            await self._quotas.admit(key, slot)
        limit = key.requests_per_minute
        if limit and (wait := self._rates[key.caller.key_id].charge(limit, time.monotonic())):
            raise over_rate(limit, wait)

    def _record(self, caller: Caller, stream: Stream, first: Presence) -> None:
        """The request and its prompt go to the worker that began the answer, and each token to its maker."""
        minute = int(time.time()) // 60 * 60
        account = Account(minute, caller.key_id, caller.user or "", _model_id(stream), first.worker)
        names = {each.worker: _storable(each.status.name) for each in (first, stream.worker)}
        names |= {worker: _storable(name) for worker, name in stream.stages.items()}
        self._ledger.add(account, Amounts(names[first.worker], 1, stream.prompt_tokens))
        for worker, tokens in stream.shares.items():
            share = Amounts(names.get(worker, ""), completion_tokens=tokens)
            self._ledger.add(account._replace(worker_id=worker), share)

    async def _sync(self) -> None:
        await self._keys.refresh()
        await self._ledger.flush()

    async def _keep_syncing(self) -> NoReturn:
        failing = False
        while True:
            await asyncio.sleep(self._interval)
            try:
                await self._sync()
            except TaskError as error:
                if not failing:
                    log.warning("Usage is kept in memory until it can be written. %s", error)
                failing = True
            else:
                failing = False

    async def _keep_sharing(self) -> NoReturn:
        while True:
            await self._spending.wait()
            self._spending.clear()
            with suppress(TaskError):  # the next sync reports it
                await self._ledger.flush()
            await asyncio.sleep(_LEAST_INTERVAL)

    async def _write_the_rest(self) -> None:
        deadline = time.monotonic() + _LAST_CHANCE
        while self._ledger.unwritten:
            try:
                await self._ledger.flush()
            except TaskError as error:
                if error.failure.code == "storage_full" or time.monotonic() > deadline:
                    log.error("These keys' tokens go unrecorded: %s. %s", dict(self._ledger.unwritten), error)
                    return
                log.warning("Waiting to write the last usage. %s", error)
                await asyncio.sleep(self._interval)


def _model_id(stream: Stream) -> str:
    """Not its alias, which may differ from worker to worker."""
    ids = (each.model for each in stream.worker.status.models if each.names[0] == stream.model)
    return _storable(next(ids, stream.model))


def _storable(name: str) -> str:
    """A worker chooses these names, and one that PostgreSQL refused would hold up the whole batch."""
    return name[:_LONGEST_NAME].replace("\0", "")
