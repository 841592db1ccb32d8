"""Waits for a server to be ready, and finds our model on it."""

import asyncio
import logging
import time

from msgspec import Struct

from gpupool.engines.servers.client import BrokenOff, Client
from gpupool.engines.servers.dialect import Dialect, Listed
from gpupool.engines.servers.supervisor import Log
from gpupool.errors import ModelError

log = logging.getLogger(__name__)

_START_MINUTES = 30  # it may compile its kernels first
_POLL_SECONDS = 0.05


class _Models(Struct):
    data: list[Listed] | None


async def wait_ready(client: Client, dialect: type[Dialect], launched: Log | None) -> None:
    """A server that we did not launch must at least listen already."""
    deadline, pause = time.monotonic() + 60 * _START_MINUTES, _POLL_SECONDS
    while not await _is_ready(client, dialect, launched):
        if time.monotonic() > deadline:
            tail = f" Its last lines:{launched.tail()}" if launched else ""
            raise ModelError(f"{client.title} was not ready after {_START_MINUTES} minutes.{tail}")
        await asyncio.sleep(pause := min(1.1 * pause, 1))


async def is_healthy(client: Client, dialect: type[Dialect]) -> bool:
    try:
        return await client.status(dialect.health) < 500
    except BrokenOff:
        return False


async def find_model(client: Client, dialect: type[Dialect], name: str | None) -> Listed:
    models = (await client.get("/v1/models", _Models)).data or []
    for model in models:
        if name and model.id.casefold() in (name.casefold(), f"{name.casefold()}:latest"):
            return model
    if len(models) == 1 and (dialect.one_model or name is None):
        log.info("%s serves %s", client.title, models[0].id)
        return models[0]
    listed = ", ".join(model.id for model in models[:20]) or "none"
    lack = f"does not serve {name}" if name else "needs a model's name"
    raise ModelError(f"{client.title} {lack}. Set model_id to one of its models: {listed}.")


async def _is_ready(client: Client, dialect: type[Dialect], launched: Log | None) -> bool:
    if launched is None:
        return await client.status(dialect.health) != 503
    if launched.ended.is_set():
        raise ModelError(f"{client.title} did not start. Its last lines:{launched.tail()}")
    return await is_healthy(client, dialect)
