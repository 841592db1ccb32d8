"""The pool's models in the database: reading a new one, and adding, unloading and removing it."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, delete, insert, select, update

from gpupool.errors import AccessError, ModelError
from gpupool.hub import inspect_model, share_folder
from gpupool.hub.gguf import is_gguf
from gpupool.modelspec.outline import Outline
from gpupool.protocol.events import TaskError
from gpupool.protocol.openai.decoding import invalid
from gpupool.protocol.pool_models import ModelRequest
from gpupool.server import audit
from gpupool.server.bus import RECONCILER, Bus, Edited
from gpupool.server.models.entry import FolderFile, PoolModel
from gpupool.server.models.tables import pool_models
from gpupool.server.store.database import Database
from gpupool.server.store.locks import exclusive

MAX_MODELS = 256


def examine(request: ModelRequest, *, share: bool) -> PoolModel:
    """Read a model's sizes, and with `share` a folder's checksums. It blocks, and raises `TaskError`."""
    for field in ("model", "alias", "revision", "quantization", "draft"):
        text = getattr(request, field)
        if text is not None and (not text.isprintable() or text != text.strip()):
            raise invalid(field, f"`{field}` must be printable, with no space at either end.")
    model = _examine_one(request, share)
    if request.draft is None:
        return model
    try:
        draft = _examine_one(ModelRequest(request.draft), share)
        return replace(model, outline=model.outline.with_draft(draft.outline), draft=draft)
    except (ModelError, TaskError) as error:
        raise invalid("draft", str(error)) from None


def _examine_one(request: ModelRequest, share: bool) -> PoolModel:
    model, files = request.model, None
    quantization = request.quantization and request.quantization.lower()
    try:
        if is_folder := os.path.isdir(os.path.expanduser(model)):  # noqa: PTH111, PTH112 (Path's can raise)
            model = str(Path(model).expanduser().resolve())
            if request.revision:
                raise invalid("revision", "A folder has no revisions. Leave `revision` out.")
        elif is_gguf(model):
            message = f"{model} names GGUF weights, and the pool's models are safetensors only."
            raise invalid("model", f"{message} Name it on the worker that is to run it, with --model.")
        outline = inspect_model(model, revision=request.revision, kind=request.type)
        outline.footprint(quantization, request.context)
        if is_folder and share:
            files = tuple(FolderFile(*file) for file in share_folder(Path(model), outline.kind))
    except AccessError as error:
        raise invalid("model", f"{error}. The server needs that token, and each worker its own") from None
    except ModelError as error:
        raise invalid("model", str(error)) from None
    keep_loaded = bool(request.keep_loaded)
    return PoolModel(
        model, outline, time.time(), request.alias, quantization, request.context, keep_loaded, files
    )


class Registry:
    """Its methods raise `TaskError`."""

    def __init__(self, db: Database, bus: Bus) -> None:
        self._db = db
        self._bus = bus

    async def models(self) -> tuple[PoolModel, ...]:
        """The oldest first."""
        return await self._db.read(_read)

    async def add(self, new: PoolModel) -> None:
        """It replaces an earlier entry of the same id."""

        def store(connection: Connection) -> None:
            exclusive(connection, "models")
            others = [model for model in _read(connection) if model.name != new.name]
            if clash := next((model for model in others if model.names & new.names), None):
                name = min(clash.names & new.names)
                message = f"The name {name!r} already stands for {clash.model}."
                raise TaskError("conflict", f"{message} Choose another alias, or remove that model.")
            if len(others) >= MAX_MODELS:
                raise TaskError("conflict", f"The pool has its limit of {MAX_MODELS} models. Remove one.")
            connection.execute(delete(pool_models).where(pool_models.c.name == new.name))
            connection.execute(insert(pool_models).values(_row(new)))
            audit.record(connection, "model.add", new.model)

        await self._db.write(store)
        self._bus.publish(RECONCILER, Edited())

    async def unload(self, name: str) -> PoolModel:
        return await self._change(name, update(pool_models).values(unloaded_at=time.time()), "model.unload")

    async def end_unload(self, model: PoolModel) -> None:
        """Unless the admin has unloaded it again since `model` was read."""
        same = pool_models.c.name == model.name, pool_models.c.unloaded_at == model.unloaded_at
        statement = update(pool_models).where(*same).values(unloaded_at=None)
        await self._db.write(lambda connection: connection.execute(statement))

    async def remove(self, name: str) -> PoolModel:
        return await self._change(name, delete(pool_models), "model.remove")

    async def _change(self, name: str, statement: Any, action: str) -> PoolModel:
        def change(connection: Connection) -> PoolModel:
            exclusive(connection, "models")
            models = _read(connection)
            if not (found := next((each for each in models if name.casefold() in each.names), None)):
                known = ", ".join(each.model for each in models) or "none"
                message = f"The admin has added no model {name[:200]!r}. Those that were added: {known}."
                raise TaskError("model_not_found", message, "model")
            connection.execute(statement.where(pool_models.c.name == found.name))
            audit.record(connection, action, found.model)
            return found

        model = await self._db.write(change)
        self._bus.publish(RECONCILER, Edited())
        return model


def _read(connection: Connection) -> tuple[PoolModel, ...]:
    return tuple(map(_model, connection.execute(select(pool_models).order_by(pool_models.c.added_at))))


def _model(row: Row[Any]) -> PoolModel:
    outline, draft = msgspec.json.decode(row.outline, type=Outline), None
    if outline.draft:
        name, files = msgspec.json.decode(row.draft, type=tuple[str, tuple[FolderFile, ...] | None])
        draft = PoolModel(name, outline.draft, row.added_at, files=files)
    return PoolModel(
        row.model,
        outline,
        row.added_at,
        row.alias,
        row.quantization,
        row.context,
        row.keep_loaded,
        row.files and msgspec.json.decode(row.files, type=tuple[FolderFile, ...]),
        row.unloaded_at,
        draft,
    )


def _row(model: PoolModel) -> dict[str, object]:
    plain = ("name", "model", "alias", "quantization", "context", "keep_loaded", "added_at")
    return {field: getattr(model, field) for field in plain} | {
        "outline": msgspec.json.encode(model.outline).decode(),
        "files": model.files and msgspec.json.encode(model.files).decode(),
        "draft": model.draft and msgspec.json.encode((model.draft.model, model.draft.files)).decode(),
    }
