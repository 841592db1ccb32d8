"""Remembers which models the pool has served, so that work is accepted for one whose machines are away."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, select

from gpupool.api.service import Caller
from gpupool.protocol.events import TaskError
from gpupool.protocol.frames import ModelStatus
from gpupool.protocol.media import ModelType
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.pool_models import ModelView
from gpupool.protocol.task_types import check_type, serves
from gpupool.server.dispatch import Dispatcher
from gpupool.server.jobs.tables import served_models
from gpupool.server.keys import Meter
from gpupool.server.store.database import Database
from gpupool.server.store.upsert import upsert

_LONGEST_NAME = 512  # characters. A worker chooses names, and PostgreSQL cannot index one of any length


class _Served(NamedTuple):
    model: str  # its id
    type: ModelType


class ServedModels:
    def __init__(self, db: Database, dispatcher: Dispatcher, meter: Meter) -> None:
        self._db = db
        self._dispatcher = dispatcher
        self._meter = meter
        self._recorded: dict[str, _Served] = {}

    async def record(self) -> None:
        """Those that workers name. The admin's are listed for just as long as they are in the pool."""
        if news := dict(self._offered(added=False).items() - self._recorded.items()):
            await self._db.write(lambda connection: _write(connection, news))
            self._recorded |= news

    async def resolve(self, caller: Caller, model: str | None, needed: ModelType) -> str:
        """The name as the pool spells it. None asks for the only model of that type."""
        known = offered = self._offered()
        if not _spelling(model, offered):
            known = await self._db.read(_read) | offered
        if name := _spelling(model, known):
            check_type(name, known[name].type, needed)
            return name
        pools = [known] if model else [self._offered(guests=caller.allow_guests), offered, known]
        usable = {
            name: served
            for name, served in _first_of_type(pools, needed).items()
            if self._meter.may_use(caller, name)
        }
        if model is None and len(set(usable.values())) == 1:
            return min(usable, key=lambda name: name != usable[name].model)  # its id, rather than an alias
        choices = f"Name one of: {', '.join(sorted(usable))}." if usable else "Join a worker that serves one."
        if model is None and usable:
            raise invalid("model", f"`model` is required, since the pool serves several. {choices}")
        missing = (
            f"the model {model[:200]!r}" if model else f"a model of the type {needed} that this key may use"
        )
        raise TaskError("model_not_found", f"The pool has never served {missing}. {choices}", "model")

    def _offered(self, *, guests: bool = True, added: bool = True) -> dict[str, _Served]:
        """Each id and alias, with the model that it stands for."""
        pool = self._dispatcher.pool
        online = (offer for offer in pool.sorts.samples() if offer.worker.online)
        held = (offer.model for offer in online if guests or not offer.guest)
        models: list[ModelStatus | ModelView] = [
            *(model for model in held if not model.assigned and (model.state != "failed" or model.info)),
            *(model for model in pool.catalogue.models if model.added_at and added),
        ]
        return {
            name: _Served(model.model, model.type)
            for model in models
            if all(name.isprintable() and len(name) <= _LONGEST_NAME for name in model.names)
            for name in model.names
        }


def _spelling(model: str | None, names: Mapping[str, _Served]) -> str | None:
    return min((name for name in names if model and name.casefold() == model.casefold()), default=None)


def _first_of_type(pools: list[dict[str, _Served]], needed: ModelType) -> dict[str, _Served]:
    """Those of that very type in the first pool that has any; else those of another type that serves it."""
    for fits in (operator.eq, serves):
        for pool in pools:
            if found := {name: served for name, served in pool.items() if fits(served.type, needed)}:
                return found
    return {}


def _read(connection: Connection) -> dict[str, _Served]:
    return {row.name: _Served(row.model, row.type) for row in connection.execute(select(served_models))}


def _write(connection: Connection, names: Mapping[str, _Served]) -> None:
    insert = upsert(connection, served_models)
    connection.execute(
        insert.on_conflict_do_update(
            index_elements=["name"], set_={field: insert.excluded[field] for field in _Served._fields}
        ),
        [{"name": name, **served._asdict()} for name, served in sorted(names.items())],
    )
