"""`gpupool up`: its flags."""

from pathlib import Path
from typing import Annotated

import typer


def up(
    model: Annotated[
        str | None, typer.Option(help="A hub id or a folder. Default: the best that suits this machine.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="The worker's settings. Default: config.yaml, if there is one.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    public_url: Annotated[
        str | None, typer.Option(help="The URL by which other machines reach this server.")
    ] = None,
    data_dir: Annotated[
        Path | None, typer.Option(help="Where the admin key is kept. Default: the platform's data folder.")
    ] = None,
) -> None:
    """Run a server and one worker on this machine, and print how to call them."""
    from gpupool.cli.local_pool import run_local_pool
    from gpupool.config import load_config
    from gpupool.config.datadir import DataDir

    run_local_pool(load_config(config, model=model), DataDir(data_dir), host, port, public_url)
