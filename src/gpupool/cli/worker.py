"""`gpupool worker`: its flags."""

from pathlib import Path
from typing import Annotated

import typer

from gpupool.cli.server import StateFolder

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", help="The worker's settings. Default: config.yaml, if there is one."),
]
ModelId = Annotated[
    str | None,
    typer.Option("--model", help="A hub id or a folder. Default: the best that suits this machine."),
]


def worker(
    config: ConfigFile = None,
    server: Annotated[
        str | None, typer.Option(help="The server's URL. Default: the one that it joined.")
    ] = None,
    join: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="From `gpupool invite`. It is needed only once.")
    ] = None,
    model: ModelId = None,
    data_dir: StateFolder = None,
) -> None:
    """Lend this machine to a pool."""
    from gpupool.cli.lender import run_worker
    from gpupool.config.datadir import DataDir

    run_worker(config, server, join, model, DataDir(data_dir))
