"""`gpupool leave`: taking this machine out of its pool."""

from typing import Annotated

import typer

from gpupool.cli.server import StateFolder
from gpupool.cli.worker import ConfigFile
from gpupool.errors import GpupoolError


def leave(
    purge: Annotated[
        bool,
        typer.Option("--purge", help="Also delete the worker's state, and the models that it downloaded."),
    ] = False,
    config: ConfigFile = None,
    data_dir: StateFolder = None,
) -> None:
    """Stop this machine's worker, and leave its pool. The server need not be running."""
    import asyncio

    from gpupool.cli import background
    from gpupool.cli.lifetime import say
    from gpupool.cli.terminal import tell
    from gpupool.config import load_config
    from gpupool.config.datadir import DataDir
    from gpupool.hub import storage
    from gpupool.hub.selection import spell_bytes
    from gpupool.transport.pieces import LinkError
    from gpupool.worker import control
    from gpupool.worker.identity import forget_identity, read_identity
    from gpupool.worker.membership import membership

    data = DataDir(data_dir)
    identity = read_identity(data)
    settings = load_config(config, enrolled=identity)
    if settings.token is not None:
        control.request(data, "stop")
    elif control.request(data, "status"):
        raise GpupoolError(
            f"The worker on {data.path} joined no pool from this folder: it is part of `gpupool up`, or its "
            "token is in other settings. Stop it with Ctrl-C, or take the machine back with `gpupool pause`"
        )
    if background.remove(data):
        say("Removed its service.")
    with data.claim("worker", wait=10 if settings.token else 0):
        if settings.token is None:
            say("This machine is in no pool.")
        else:
            member = membership(settings, data)
            try:
                asyncio.run(member.resign())
            except LinkError as error:
                tell(f"The server was not told ({error}). Its admin can `gpupool revoke {member.worker_id}`")
            forget_identity(data)
            say(f"Left the pool at {member.remote}.")
            if identity is None or identity.token != member.token:
                tell("Remove worker_id and token from your settings too")
        # They are made from the pool's prompts, and are of no use to another.
        if (purge or settings.token) and (freed := data.clear_kv_cache()):
            say(f"Deleted {spell_bytes(freed)} of cached prompts.")
        if purge:
            forget_identity(data)
            control.forget(data)
            say(f"Deleted {spell_bytes(storage.purge(data.path))} of downloads, and the worker's state.")
