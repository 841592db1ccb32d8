"""`gpupool service`: starting the worker at boot or login."""

from typing import Annotated

import typer

from gpupool.cli.options import group
from gpupool.cli.server import StateFolder
from gpupool.cli.terminal import inert
from gpupool.cli.worker import ConfigFile

service = group("Start this machine's worker at boot or login.")


@service.command()
def install(
    config: ConfigFile = None,
    model: Annotated[
        str | None, typer.Option("--model", help="A hub id or a folder. Default: the pool's.")
    ] = None,
    data_dir: StateFolder = None,
) -> None:
    """Run the worker in the background from now on, with this folder's settings and variables."""
    from gpupool.cli import background
    from gpupool.config.datadir import DataDir

    print(inert("\n".join(background.install(config, model, DataDir(data_dir)))))


@service.command()
def remove(data_dir: StateFolder = None) -> None:
    """Stop the background worker, and start it no more. The machine stays in its pool."""
    from gpupool.cli import background
    from gpupool.config.datadir import DataDir

    data = DataDir(data_dir)
    print(inert("Removed the service." if background.remove(data) else f"{data.path} has no service."))


@service.command(hidden=True)
def run(data_dir: StateFolder = None) -> None:
    """What the system runs."""
    from gpupool.cli import background
    from gpupool.config.datadir import DataDir

    background.run(DataDir(data_dir))
