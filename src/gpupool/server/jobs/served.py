"""Remembers which models the pool has served, so that work is accepted for one whose machines are away."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from gpupool.api.service import Caller
from gpupool.protocol.events import TaskError
from gpupool.protocol.openai.decoding import invalid
from gpupool.server.dispatch import Dispatcher
from gpupool.server.jobs.tables import served_models
from gpupool.server.keys import Meter
from gpupool.server.store.database import Database
from gpupool.server.store.upsert import upsert

_LONGEST_NAME = 512  # characters. A worker chooses names, and PostgreSQL cannot index one of any length


class ServedModels:
    def __init__(self, db: Database, dispatcher: Dispatcher, meter: Meter) -> None:
        self._db = db
        self._dispatcher = dispatcher
        self._meter = meter
        self._recorded: dict[str, str] = {}

    async def record(self) -> None:
        if news := dict(self._offered().items() - self._recorded.items()):
            await self._db.write(lambda connection: _write(connection, news))
            self._recorded |= news

    async def resolve(self, caller: Caller, model: str | None) -> str:
        """The name as the pool spells it. None asks for the only model that there is."""
        offered = self._offered()
        if name := _spelling(model, offered):
            return name
        known = await self._db.read(_read) | offered
        if name := _spelling(model, known):
            return name
        candidates = known if model else self._offered(guests=caller.allow_guests) or offered or known
        usable = {name: served for name, served in candidates.items() if self._meter.may_use(caller, name)}
        if model is None and len(set(usable.values())) == 1:
            return min(usable, key=lambda name: name != usable[name])  # its id, rather than an alias
        choices = f"Name one of: {', '.join(sorted(usable))}." if usable else "Join a worker that serves one."
        if model is None and usable:
            raise invalid("model", f"`model` is required, since the pool serves several. {choices}")
        missing = f"the model {model[:200]!r}" if model else "a model that this key may use"
        raise TaskError("model_not_found", f"The pool has never served {missing}. {choices}", "model")

    def _offered(self, *, guests: bool = True) -> dict[str, str]:
        """Each id and alias, with the id that it stands for."""
        online = (offer for offer in self._dispatcher.pool.offers() if offer.worker.online)
        models = (offer.model for offer in online if guests or not offer.worker.guest)
        return {
            name: model.model
            for model in models
            if (model.state != "failed" or model.info)
            and all(name.isprintable() and len(name) <= _LONGEST_NAME for name in model.names)
            for name in model.names
        }


def _spelling(model: str | None, names: Mapping[str, str]) -> str | None:
    return min((name for name in names if model and name.casefold() == model.casefold()), default=None)


def _read(connection: Connection) -> dict[str, str]:
    return dict(connection.execute(select(served_models.c.name, served_models.c.model)).all())


def _write(connection: Connection, names: Mapping[str, str]) -> None:
    insert = upsert(connection, served_models)
    connection.execute(
        insert.on_conflict_do_update(index_elements=["name"], set_={"model": insert.excluded.model}),
        [{"name": name, "model": model} for name, model in sorted(names.items())],
    )
