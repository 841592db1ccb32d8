"""`gpupool update`: its flags."""

from typing import Annotated

import typer

from gpupool.cli.server import StateFolder
from gpupool.cli.worker import ConfigFile


def update(
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Even though others could alter the package on its way.")
    ] = False,
    config: ConfigFile = None,
    data_dir: StateFolder = None,
) -> None:
    """Install the version that this machine's server runs."""
    from gpupool.cli.updating import update_from_server
    from gpupool.config.datadir import DataDir

    update_from_server(config, DataDir(data_dir), insecure)
